"""A frozen model's repeated calls: one plan, runs of packed kernels, overwritten residuals and sliced batches.

`fusedact.record()` makes each step run on its own, so these tests watch PyTorch's operators instead.
"""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import fusedact
from fusedact.policy import frozen as policy
from fusedact.policy.timing import peak_memory
from fusedact.rewrite.freeze.frozen import FrozenStep
from tests.rewrite.compare import TOLERANCE, Block, layer, net, on_routes, trained, twins
from tests.rewrite.freeze.models import (
    IN_PLACE,
    NEW,
    assert_repeats,
    frozen,
    image,
    needs_onednn,
    operators,
    trunk,
    unit,
)

pytestmark = [needs_onednn, on_routes("auto")]  # a frozen layer runs on oneDNN at any size


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def test_nested_modules_go_from_kernel_to_kernel(monkeypatch):
    fused, plain = frozen(trunk())
    assert_repeats(fused, plain, x := image())
    monkeypatch.setattr(FrozenStep, "apply", None)
    assert operators(fused, x) == [NEW, NEW, IN_PLACE, NEW, IN_PLACE]


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.block(x),
        lambda self, x: (y := self.unit(x), self.block(y)),
        lambda self, x: ((y := self.unit(x))[:, 1:], self.block(y))[0],
        lambda self, x: self.block(y := self.unit(x)) * self.other(y),
        lambda self, x: self.other[1](self.other[0](y := self.unit(x))) + y,
        lambda self, x: self.block(y := self.unit(x)) + y,
    ],
    ids=["the caller's", "returned", "viewed", "read by a later layer", "the layer's own input", "added twice"],
)
def test_a_residual_that_is_still_needed_is_not_overwritten(forward):
    fused, plain = frozen(net(forward, unit=unit(), block=Block(), other=unit()))
    assert_repeats(fused, plain, x := image())
    assert IN_PLACE not in operators(fused, x)


def test_a_layer_reads_the_residual_where_its_chain_ends():
    def forward(self, x):
        y = self.unit(x)
        early = self.early(y)
        total = self.late(x) + y
        return total, early.tanh()

    layers = {name: nn.Conv2d(4, 4, 1) for name in ("early", "late")}
    assert_repeats(*frozen(net(forward, unit=unit(), **layers)), image())


@pytest.mark.parametrize("shape", [(2, 1, 5, 6), (2, 8, 1, 1)])
def test_a_sum_whose_two_formats_coincide(shape):
    layers = nn.Sequential(unit(shape[1], 4), nn.Conv2d(4, shape[1], 3, padding=1))
    assert_repeats(*frozen(net(lambda self, x: x + self.layers(x), layers=layers)), image(*shape))


def test_a_residual_that_autograd_saved_is_not_overwritten():
    def forward(self, x):
        y = self.unit(x)
        return self.head(y), self.block(y)

    fused, plain = frozen(net(forward, unit=unit(), block=Block(), head=nn.Conv2d(4, 2, 1)))
    x = image()
    with torch.enable_grad():
        gradients = [torch.autograd.grad(model(x)[0].sum(), model.head.weight) for model in (fused, plain)]
    assert_close(*gradients, **TOLERANCE)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[1][1].bn2.running_mean.add_(1),
        lambda model: setattr(model[0][0], "weight", nn.Parameter(-model[0][0].weight)),
        lambda model: setattr(model[1][0].conv1, "bias", None),
        lambda model: setattr(model[1][0].bn1, "eps", 0.5),
        lambda model: setattr(model[1][0], "relu", nn.Tanh()),
        lambda model: model[1].register_forward_hook(lambda module, args, output: -output),
    ],
)
def test_a_change_deep_in_the_model_is_seen(change):
    fused, plain = frozen(trunk())
    assert_repeats(fused, plain, x := image())
    before = plain(x)
    change(fused), change(plain)
    assert not torch.allclose(plain(x), before)
    assert_repeats(fused, plain, x)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_other_inputs_and_settings_after_a_repeated_call():
    fused, plain = frozen(trunk())
    for x in (image(), image(3, 4, 1, 1), image().contiguous(), image()[0:1, :, ::2], image(0, 4, 5, 6), image()):
        assert_repeats(fused, plain, x)
    with fusedact.options(route="unfused"):
        assert NEW not in operators(fused, x)
    with torch.autocast("cpu", torch.bfloat16):
        assert fused(x).dtype == plain(x).dtype
    assert_close(*[torch.func.jvp(model, (x,), (x,)) for model in (fused, plain)], **TOLERANCE)
    with FlopCounterMode(display=False) as counter, pytest.warns(UserWarning, match="global module hook"):
        fused(x)
    assert counter.get_total_flops() == 2 * x.numel() * 4 * (3 * 9 + 2)
    with pytest.raises(TypeError, match="conv2d"):
        frozen(unit()[::2])[0](None)
    with pytest.raises(ValueError, match="expected 4D input"):
        fused(x[0])
    with pytest.raises(RuntimeError, match="to have 4 channels"):
        fused(image(2, 3, 5, 6))


def test_a_rank_that_a_residual_changes_is_read_where_it_was():
    def forward(self, x, y):
        z = self.first(x) + y
        return z.dim(), self.second(z).relu()

    fused, plain = frozen(net(forward, first=nn.Conv2d(4, 4, 1), second=nn.Conv2d(4, 4, 1)))
    for _ in range(2):
        assert_close(fused(x := image()[0], y := image()), plain(x, y), **TOLERANCE)


@pytest.mark.parametrize("how", ["excluded", "added", "unfused", "fused again"])
def test_a_head_outside_the_snapshot_trains(how):
    model = trained(nn.Sequential(trunk().requires_grad_(False), unit()))
    fused, plain = twins(model, freeze=True, exclude=["1"] * (how == "excluded"))
    assert_repeats(fused, plain, x := image())
    if how == "added":
        fused[1] = copy.deepcopy(plain[1])
    elif how != "excluded":
        (fusedact.unfuse if how == "unfused" else fusedact.fuse)(fused[1])
    for training in (False, True):
        gradients = []
        for model in (fused, plain):
            model.train(training)[0].eval()
            with torch.enable_grad():
                gradients.append(torch.autograd.grad(model(x).sum(), model[1][0].weight))
        assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_a_hook_in_the_first_call_does_no_lasting_harm():
    fused, x = frozen(trunk())[0], image()
    with fused[1][0].register_forward_hook(lambda *_: None):
        fused(x)
    fused(x)
    assert operators(fused, x) == [NEW, NEW, IN_PLACE, NEW, IN_PLACE]


def test_a_child_in_training_mode_is_refused():
    fused = fusedact.fuse(nn.Sequential(layer()).eval(), freeze=True)
    fused(x := torch.randn(5, 8))
    fused[0].train()
    with pytest.raises(RuntimeError, match="0 is in training mode"):
        fused(x)


@pytest.mark.parametrize("batch", [1, 2, 7])
@pytest.mark.parametrize("last", [4, 64], ids=["small result", "large result"])
def test_large_batches_go_through_wide_layers_in_slices(monkeypatch, batch, last):
    monkeypatch.setattr(policy, "LARGEST_REUSED_BYTES", 2 * 64 * 30 * 4)
    fused, plain = frozen(nn.Sequential(unit(4, 64), Block(64), unit(64, 4), Block(), unit(4, last)))
    assert_repeats(fused, plain, x := image(batch, 4, 5, 6))
    slices = (batch + 1) // 2
    assert sum(name in (NEW, IN_PLACE) for name in operators(fused, x)) == 4 * slices + 3


def test_a_run_with_two_inputs_is_not_sliced(monkeypatch):
    monkeypatch.setattr(policy, "LARGEST_REUSED_BYTES", 1)
    model = net(
        lambda self, x: self.last(self.first(x) + self.skip), first=nn.Conv2d(4, 4, 1), last=unit()[::2], skip=image()
    )
    assert_repeats(*frozen(model), image())


def test_slices_lower_the_peak_memory(monkeypatch):
    monkeypatch.setattr(policy, "LARGEST_REUSED_BYTES", 64 * 32 * 32 * 4)
    fused, plain = frozen(nn.Sequential(unit(4, 64), unit(64, 4)))
    assert_repeats(fused, plain, x := image(16, 4, 32, 32))
    assert peak_memory(lambda: fused(x), x.device) < 4 * policy.LARGEST_REUSED_BYTES


def test_threads_share_a_model():
    fused, plain = frozen(trunk())
    inputs = [image(1 + index % 6, 4, 5, 6) for index in range(48)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(torch.no_grad()(fused), inputs))
    assert_close(outputs, list(map(plain, inputs)), **TOLERANCE)


def test_unpacked_layers_skip_their_checks_too(triton, monkeypatch):
    fused, plain = (model.to(triton.device) for model in frozen(trunk()))
    assert_repeats(fused, plain, x := image().to(triton.device))
    monkeypatch.setattr(FrozenStep, "apply", None)
    triton.launches.clear()
    fused(x)
    assert len(triton.launches) == 5


def test_a_sum_keeps_the_layout_of_its_first_operand():
    fused, plain = frozen(net(lambda self, x: x + self.unit[0](x), unit=unit()))
    assert_repeats(fused, plain, image().contiguous())
