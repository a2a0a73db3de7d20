"""Chains that start at a norm: BatchNorm in training or after no layer, GroupNorm and InstanceNorm."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fusedact
from tests.rewrite.compare import (
    BFLOAT16,
    TOLERANCE,
    Block,
    assert_same,
    bare_1x1,
    compile_and_list,
    net,
    on_routes,
    ops_of,
    patterns,
    reasons,
    trained,
    twins,
)

pytestmark = pytest.mark.filterwarnings("ignore:fuse found nothing")

NORMS = {
    "batch_norm": lambda: nn.BatchNorm2d(4),
    "cumulative": lambda: nn.BatchNorm2d(4, momentum=None),
    "untracked": lambda: nn.BatchNorm2d(4, affine=False, track_running_stats=False),
    "group_norm": lambda: nn.GroupNorm(2, 4),
    "instance_norm": lambda: nn.InstanceNorm2d(4, affine=True),
}


def images(memory_format=torch.contiguous_format):
    return (torch.randn(3, 4, 5, 6) * 2 + 1).contiguous(memory_format=memory_format)


def after(norm, function, **attributes):
    """`function` gets the model, the norm's result and its input."""
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return net(lambda self, x: function(self, self.norm(x), x), norm=norm, **attributes)


def op_of(norm):
    return "batch_norm" if isinstance(norm, nn.BatchNorm2d) else "group_norm"


@on_routes("library", "triton")
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=["NCHW", "NHWC"])
@pytest.mark.parametrize("name", NORMS)
def test_norm_with_residual_and_activation(name, memory_format):
    fused, plain = twins(after(NORMS[name](), lambda self, z, x: F.silu(z + x)))
    for training in (True, True, False):
        x = images(memory_format)
        assert assert_same(fused.train(training), plain.train(training), x) == [op_of(plain.norm)]
    assert fused(x).stride() == plain(x).stride()


@pytest.mark.parametrize("name", ["batch_norm", "group_norm"])
@pytest.mark.parametrize(
    ("function", "pattern"),
    [
        (lambda self, z, x: x + z, "residual"),
        (lambda self, z, x: self.prelu(z), "prelu"),
        (lambda self, z, x: F.elu(z).add_(x), "elu(alpha=1) + output_residual"),
        (lambda self, z, x: F.gelu(z) * self.per_column / 2, "gelu + output_scale"),
    ],
)
def test_stages_after_a_norm(name, function, pattern):
    model = after(NORMS[name](), function, prelu=nn.PReLU(4), per_column=nn.Parameter(torch.randn(4)))
    fused, plain = twins(model)
    assert patterns(fused) == [f"{name} + {pattern}"]
    assert assert_same(fused, plain, torch.randn(4, 4, 4, 4)) == [name]


def test_a_sum_written_into_one_norms_result_goes_to_the_other_norm():
    """As in the first block of each of ResNet's stages, where only the later norm can reach the activation."""

    def forward(self, z, x):
        z += self.shortcut(x)
        return z.relu_()

    shortcut = nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4))
    fused, plain = twins(after(nn.BatchNorm2d(4), forward, shortcut=shortcut))
    assert patterns(fused) == ["batch_norm + residual + relu"]
    assert assert_same(fused, plain, images()) == ["batch_norm"]


@on_routes("auto")
@pytest.mark.parametrize(
    ("activation", "gradients", "expected"),
    [
        (nn.ReLU(inplace=True), False, "unfused"),
        (nn.ReLU(), False, "library"),
        (nn.SiLU(inplace=True), False, "unfused"),
        (nn.SiLU(inplace=True), True, "library"),  # it keeps less for backward
    ],
)
def test_a_cpu_leaves_a_chain_that_already_works_in_place(activation, gradients, expected):
    fused, plain = twins(nn.Sequential(nn.BatchNorm2d(4), activation))
    x = torch.randn(8, 4, 128, 128)
    with torch.set_grad_enabled(gradients), fusedact.record() as calls:
        assert_close(fused(x), plain(x), **TOLERANCE)
    assert [call.route for call in calls] == [expected]


def test_drop_path_after_batch_norm():
    model = after(nn.BatchNorm2d(4), lambda self, z, x: z * z.new_empty(z.size(0), 1, 1, 1).bernoulli_(0.5) + x)
    fused, plain = twins(model)
    assert patterns(fused) == ["batch_norm + output_scale + output_residual"]
    assert assert_same(fused, plain, images()) == ["batch_norm"]


@pytest.mark.parametrize("activation", [nn.ELU(), nn.ReLU6()])
def test_output_may_be_edited(activation):
    model = after(nn.BatchNorm2d(4), lambda self, z, x: self.activation(z).sub_(1), activation=activation)
    assert assert_same(*twins(model), images()) == ["batch_norm"]


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_a_layer_takes_an_eval_mode_batch_norm_if_there_is_one(freeze):
    model = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU())
    fused, plain = twins(trained(model), freeze=freeze)
    assert patterns(fused) == ["batch_norm + relu", "conv2d + batch_norm + relu"]
    assert assert_same(fused, plain, images()) == ["batch_norm", "conv2d"]


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("name", ["Conv1d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"])
def test_eval_mode_batch_norm_after_any_convolution(name, freeze):
    axes = int(name[-2])
    layers = getattr(nn, name)(4, 6, 3, stride=2, groups=2), getattr(nn, f"BatchNorm{axes}d")(6), nn.LeakyReLU()
    fused, plain = twins(trained(nn.Sequential(*layers)), freeze=freeze)
    with torch.set_grad_enabled(not freeze):
        calls = assert_same(fused, plain, torch.randn(2, 4, *[5] * axes))
    assert calls == [name.lower().replace("transpose", "_transpose")]


@torch.no_grad()
@pytest.mark.slow
def test_group_norm_on_a_gpu_has_the_format_of_this_pytorchs():
    pytest.importorskip("triton")
    fused, plain = twins(nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU()).to("meta"))
    x = images(torch.channels_last).to("meta")
    with fusedact.testing.compiled_for("sm_90"), fusedact.record() as calls:
        assert fused(x).stride() == plain(x).stride()
    assert ops_of(calls) == ["group_norm"]


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_instance_norm_of_any_rank(axes):
    layers = getattr(nn, f"Conv{axes}d")(4, 4, 1, bias=False), getattr(nn, f"InstanceNorm{axes}d")(4), nn.LeakyReLU()
    assert assert_same(*twins(nn.Sequential(*layers)), torch.randn(2, 4, *[5] * axes)) == ["group_norm"]


@pytest.mark.parametrize("shape", [(4, 5), (3, 4, 5)])
def test_instance_norm_with_and_without_a_batch(shape):
    assert_same(*twins(nn.Sequential(nn.InstanceNorm1d(4), nn.ReLU())), torch.randn(shape))


@pytest.mark.parametrize("layers", [0, 1])
@pytest.mark.parametrize(
    ("norm", "reason"),
    [
        (nn.SyncBatchNorm(4), "across processes"),
        (nn.InstanceNorm2d(4, track_running_stats=True), "keeps running statistics"),
    ],
)
def test_norms_that_are_left_alone_say_why(norm, reason, layers):
    fused, plain = twins(nn.Sequential(*[nn.Conv2d(4, 4, 1)] * layers, copy.deepcopy(norm), nn.ReLU()))
    assert assert_same(fused, plain, images()) == []
    assert reason in reasons(fused)["0"]


@pytest.mark.parametrize(
    ("norm", "shape"),
    [
        (nn.BatchNorm2d(4), (1, 4, 1, 1)),
        (nn.BatchNorm2d(4), (2, 3, 2, 2)),
        (nn.BatchNorm2d(4), (2, 4, 2)),
        (nn.GroupNorm(2, 4), (2, 5, 2, 2)),
        (nn.InstanceNorm2d(4), (2, 4, 1, 1)),
    ],
)
def test_bad_input_raises_what_it_did_and_leaves_the_same_statistics(norm, shape):
    models, messages = twins(nn.Sequential(copy.deepcopy(norm), nn.ReLU())), []
    for model in models:
        with pytest.raises((ValueError, RuntimeError)) as raised:
            model(torch.randn(shape))
        messages.append(repr(raised.value))
    assert messages[0] == messages[1]
    assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


@pytest.mark.parametrize(("residual", "calls"), [(torch.randn(4, 1, 1), 1), (torch.randn(2, 3, 4, 5, 6), 0), (2.0, 0)])
def test_statistics_move_once_whether_or_not_the_residual_fits(residual, calls):
    model = net(lambda self, x, r: F.relu(self.norm(x) + r), norm=nn.BatchNorm2d(4))
    assert len(assert_same(*twins(model), images(), residual)) == calls


def test_statistics_are_read_after_their_update():
    model = after(nn.BatchNorm2d(4), lambda self, z, x: F.relu(z + self.norm.running_mean.sum().expand(6)))
    with torch.no_grad():
        assert assert_same(*twins(model), images()) == []


@on_routes("library", "triton")
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_moves_the_statistics_as_in_eager(reentrant):
    block = Block()
    block.bn2.momentum = None
    models = twins(net(lambda self, x: checkpoint(self.block, x, use_reentrant=reentrant), block=block))
    x, states = images().requires_grad_(), []
    with fusedact.record() as calls:
        for model in models:
            model(x).square().mean().backward()
            states.append([model.state_dict(), [parameter.grad for parameter in model.parameters()]])
    assert_close(*states, **TOLERANCE)
    expected = ["batch_norm", *bare_1x1(), "batch_norm", "batch_norm"]
    assert ops_of(calls)[: len(expected)] == expected  # recomputation may end inside a call, which is then not logged


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast(name, dtype):
    model = nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), NORMS[name](), nn.SiLU())
    with torch.autocast("cpu", torch.bfloat16):
        calls = assert_same(*twins(model if dtype == torch.bfloat16 else model[1:]), images(), tolerance=BFLOAT16)
    assert calls == [op_of(model[1])]


@pytest.mark.parametrize("name", ["batch_norm", "group_norm", "instance_norm"])
def test_the_compile_backend_takes_them(name):
    torch.compiler.reset()
    plain = after(NORMS[name](), lambda self, z, x: F.silu(z + x))
    compiled, _ = compile_and_list(copy.deepcopy(plain), fullgraph=True)
    for _ in range(2):
        assert assert_same(compiled, plain, images()) == [op_of(plain.norm)]
