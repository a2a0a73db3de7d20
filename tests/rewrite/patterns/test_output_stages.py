"""Scales on either side of the activation, and the residual and the BatchNorm after it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fusedact
from fusedact.rewrite.capture.marks import SITE
from tests.rewrite.compare import (
    BFLOAT16,
    Gated,
    assert_same,
    compile_and_list,
    mlp,
    net,
    on_routes,
    patterns,
    trained,
    twins,
)

pytestmark = pytest.mark.filterwarnings("ignore:fuse found nothing")


def operands_of(model, *inputs):
    """For each fused call, the operands of its epilogue. A pattern alone does not show that they were fused."""
    with fusedact.record() as calls:
        model(*inputs)
    stages = ("scale", "residual", "output_scale", "output_residual")
    return [[name for name in stages if name in call.problem.operands] for call in calls]


def check(model, pattern, operands, *inputs, **options):
    fused, plain = twins(model)
    assert patterns(fused) == [pattern]
    assert_same(fused, plain, *inputs, **options)
    assert operands_of(fused, *inputs) == [operands]
    assert fused(*inputs).stride() == plain(*inputs).stride()


def after_linear(function):
    """`function` gets the layer's result, its input, and a parameter with a value for each output."""
    return net(lambda self, x: function(self.fc(x), x, self.g), fc=nn.Linear(8, 8), g=nn.Parameter(torch.randn(8)))


def scaled_in_place(z, x, g):
    z *= 0.5
    z += x
    return z


@on_routes("library", "triton")
@pytest.mark.parametrize(
    ("function", "pattern"),
    [
        (lambda z, x, g: torch.sin(3.0 * z), "scale + sin"),
        (lambda z, x, g: F.gelu(z * g + x), "scale + residual + gelu"),
        (lambda z, x, g: x + g * z, "output_scale + output_residual"),
        (lambda z, x, g: x + F.silu(z), "silu + output_residual"),
        (lambda z, x, g: F.relu(z).mul(g) / 4 + x, "relu + output_scale + output_residual"),
        (lambda z, x, g: (x + z) / 2, "residual + output_scale"),
        (lambda z, x, g: z * 0 + x, "output_scale + output_residual"),
        (lambda z, x, g: z * x.mean(1).unsqueeze(1) + x, "output_scale + output_residual"),
        (scaled_in_place, "output_scale + output_residual"),
    ],
)
def test_stages_after_a_layer(function, pattern):
    operands = [name for name in pattern.split(" + ") if name.endswith(("scale", "residual"))]
    check(after_linear(function), f"linear + {pattern}", operands, torch.randn(2, 5, 8))


@pytest.mark.parametrize(
    "function",
    [
        lambda z, x, g: torch.div(x, z),
        lambda z, x, g: z / (g.abs() + 1),
        lambda z, x, g: torch.div(z, 0.3, rounding_mode="floor"),
        lambda z, x, g: torch.add(x, z, alpha=2),
        lambda z, x, g: (x + 1).mul_(z),
        lambda z, x, g: z.permute(1, 0),
    ],
)
def test_look_alikes_are_left_alone(function, x):
    assert assert_same(*twins(after_linear(function)), x) == []


@pytest.mark.parametrize("build", [mlp, Gated])
def test_block_with_layer_scale(build, x):
    model = net(lambda self, x: x + self.block(x) * self.g, block=build(), g=nn.Parameter(torch.randn(8)))
    head = "mlp[gelu]" if build is mlp else "gated_mlp[silu]"
    check(model, f"{head} + output_scale + output_residual", ["residual", "output_scale"], x)
    with torch.autocast("cpu"):  # the float32 scale widens the product in eager, and the residual does in the op
        check(
            fusedact.unfuse(model),
            f"{head} + output_scale + output_residual",
            ["residual", "output_scale"],
            x,
            tolerance=BFLOAT16,
        )


def test_block_leaves_a_scale_that_follows_its_residual(x):
    check(net(lambda self, x: (x + self.block(x)) * 0.5, block=mlp()), "mlp[gelu] + residual", ["residual"], x)


@pytest.mark.parametrize(
    ("scale", "operands"),
    [
        (torch.randn(4, 1, 1), ["output_scale"]),
        (torch.randn(4), ["output_scale"]),  # eager aligns it with the width
        (torch.tensor(2.0), ["output_scale"]),
        (3, ["output_scale"]),
        (float("inf"), []),
        (torch.randn(3, 1, 1, 1, 1), []),
        (torch.randn(4, 1, 1).double(), []),
        (torch.randn(4, 1, 1) > 0, []),
    ],
)
@torch.no_grad()
def test_a_scale_that_does_not_fit_costs_only_its_own_stage(scale, operands):
    model = net(lambda self, x, s: torch.sigmoid(self.conv(x)) * s, conv=nn.Conv2d(4, 4, 1))
    check(model, "conv2d + sigmoid + output_scale", operands, torch.randn(2, 4, 4, 4), scale)


@pytest.mark.parametrize("scale", [2.0, torch.randn(4), torch.randn(2, 4, 1, 1), torch.tensor(0.5)])
def test_scale_between_batch_norm_and_activation(scale):
    model = net(lambda self, x, s: F.silu(s * self.bn(self.conv(x))), conv=nn.Conv2d(4, 4, 1), bn=nn.BatchNorm2d(4))
    check(trained(model), "conv2d + batch_norm + scale + silu", ["scale"], torch.randn(2, 4, 4, 4), scale)


def test_float32_scale_widens_the_result_under_autocast(x):
    with torch.autocast("cpu"):
        check(after_linear(lambda z, x, g: F.gelu(z) * g), "linear + gelu + output_scale", [], x, tolerance=BFLOAT16)


@on_routes("auto")
def test_a_number_promotes_integers():
    model = net(lambda self, x: F.linear(x, self.weight) * 0.5, weight=nn.Buffer(torch.randint(9, (8, 8))))
    with torch.no_grad():
        assert assert_same(*twins(model), torch.randint(9, (4096, 8))) == []  # large enough to be tried


@on_routes("auto")
def test_a_number_keeps_its_digits_in_float64(x):
    fused, plain = twins(after_linear(lambda z, x, g: torch.sin(z * 0.1) * 0.3).double())
    assert_same(fused, plain, x.double(), tolerance={"rtol": 1e-12, "atol": 1e-12})


def test_excitation_is_no_scale_of_its_gate():
    model = net(lambda self, x: x * torch.sigmoid(self.conv(x.mean((2, 3), keepdim=True))), conv=nn.Conv2d(4, 4, 1))
    check(model, "conv2d + sigmoid", [], torch.randn(2, 4, 3, 3))


def test_a_residual_goes_to_the_layer_that_it_leads_to_an_activation(x):
    fused, plain = twins(
        net(lambda self, x: (self.a(x) + self.b(x).relu()).tanh(), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    )
    assert patterns(fused) == ["linear + residual + tanh", "linear + relu"]
    assert assert_same(fused, plain, x) == ["linear"] * 2


@on_routes("library", "triton")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batch_norm_after_the_activation(dtype):
    model = trained(nn.Sequential(nn.Conv2d(4, 6, 1), nn.ReLU(), nn.BatchNorm2d(6))).to(dtype)
    options = {"tolerance": BFLOAT16} if dtype == torch.bfloat16 else {}
    x = torch.randn(2, 4, 3, 3, dtype=dtype)
    check(model, "conv2d + relu + batch_norm", ["output_scale", "output_residual"], x, **options)


def drop_path(x):
    """As timm writes it."""
    mask = x.new_empty((x.shape[0],) + (1,) * (x.ndim - 1)).bernoulli_(0.6)
    mask.div_(0.6)
    return x * mask


def stochastic_depth(x):
    """As torchvision writes it."""
    return x * torch.empty([x.size(0), 1, 1, 1], dtype=x.dtype, device=x.device).bernoulli_(0.6).div_(0.6)


def floored_drop_path(x):
    """As transformers writes it."""
    mask = 0.6 + torch.rand((x.shape[0], 1, 1, 1), dtype=x.dtype, device=x.device)
    mask.floor_()
    return x.div(0.6) * mask


def convnext(drop):
    def forward(self, x):
        y = self.block(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return drop(y * self.g.reshape(1, -1, 1, 1)) + x

    return net(forward, block=mlp(), g=nn.Parameter(torch.randn(8)))


def images():
    return torch.randn(6, 8, 2, 3).contiguous(memory_format=torch.channels_last)


@on_routes("library", "triton")
@pytest.mark.parametrize("drop", [lambda x: x, drop_path, stochastic_depth, floored_drop_path])
def test_layer_scale_and_drop_path_behind_a_permutation(drop):
    model = convnext(drop)
    check(model, "mlp[gelu] + output_scale + output_residual", ["residual", "output_scale"], images())
    x, states = images(), []
    for each in (model, model):
        torch.manual_seed(0)
        each(x)
        states.append(torch.get_rng_state())
        fusedact.unfuse(model)
    assert torch.equal(*states)


def test_drop_path_draws_its_mask_in_the_dtype_that_eager_does():
    class Draws(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.overloadpacket is torch.ops.aten.bernoulli_:
                masks.append((args[0].shape, args[0].dtype))
            return function(*args, **(kwargs or {}))

    masks = []
    for model in (convnext(drop_path), net(lambda self, x: drop_path(self.fc(x)) + x, fc=nn.Linear(3, 3))):
        for each in twins(model):
            with torch.autocast("cpu"), Draws():
                each(images())
    assert masks == [((6, 1, 1, 1), torch.float32)] * 2 + [((6, 1, 1, 1), torch.bfloat16)] * 2


def test_a_mask_that_changes_after_its_use_stops_the_chain(x):
    def function(z, x, g):
        mask = torch.ones(8)
        z = z * mask
        mask.mul_(2)
        return z + x

    with torch.no_grad():
        check(after_linear(function), "linear + output_scale", ["output_scale"], x)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_compile_backend_takes_them(dynamic):
    torch.compiler.reset()
    compiled, _ = compile_and_list(model := convnext(drop_path), fullgraph=True, dynamic=dynamic)
    assert assert_same(compiled, model, images()) == ["mlp"]
    assert operands_of(compiled, images().requires_grad_().clone()) == [["residual", "output_scale"]]


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: torch.sin(self.fc(x) / self.number),
        lambda self, x: x + self.fc(x).tanh() / self.number,
        lambda self, x: torch.sin(self.fc(x * self.number) * self.number),
        lambda self, x: self.fc(x).tanh() + self.number,
        lambda self, x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.number),
    ],
)
def test_a_number_that_changes_needs_no_new_trace(function, x):
    fused, plain = twins(net(function, fc=nn.Linear(8, 8), number=0.5))
    for step in range(6):
        fused.number = plain.number = 0.5 + step
        assert len(assert_same(fused, plain, x)) == 1
    (variants,) = vars(fused)[SITE].variants.values()
    assert len(variants) <= 2


def test_a_norm_undoes_the_order_of_a_residual_that_is_written_first():
    modules = {"conv": nn.Conv1d(4, 4, 1), "norm": nn.BatchNorm1d(4)}
    fused, plain = twins(trained(net(lambda self, x, skip: self.norm(F.relu(skip + self.conv(x))), **modules)))
    inputs = torch.randn(2, 4, 5), torch.randn(2, 5, 4).transpose(1, 2)
    assert len(assert_same(fused, plain, *inputs)) == 1
    assert fused(*inputs).stride() == plain(*inputs).stride()


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
def test_a_norm_undoes_the_order_that_a_series_gives_a_convolution(order, freeze):
    layers = nn.Conv1d(1, 4, 3), nn.BatchNorm1d(4), nn.ReLU()
    fused, plain = twins(trained(nn.Sequential(*[layers[index] for index in order])), freeze=freeze)
    series = torch.randn(2, 9, 1).transpose(1, 2)
    for _ in range(2):
        with torch.no_grad():
            torch.testing.assert_close(fused(series), plain(series), check_stride=True)
