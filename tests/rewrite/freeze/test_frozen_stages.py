"""Frozen layers of every kind, with every stage: what goes into the weight, and what runs after the packed kernel."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from fusedact.policy import frozen as policy
from tests.rewrite.compare import BFLOAT16, TOLERANCE, net, on_routes, trained, twins
from tests.rewrite.freeze.models import (
    IN_PLACE,
    LINEAR,
    NEW,
    assert_repeats,
    frozen,
    image,
    needs_onednn,
    operators,
    unit,
)

pytestmark = needs_onednn
TRANSPOSED = "mkldnn::_convolution_transpose_pointwise"
FORMATS = {1: torch.contiguous_format, 2: torch.channels_last, 3: torch.channels_last_3d}


@pytest.fixture(autouse=True)
def _inference(processor):
    with torch.no_grad():
        yield


# Each forward, and the operators that follow its packed kernel.
STAGES = {
    "number": (lambda self, x: torch.tanh(3 * self.layer(x)), []),
    "norm and scale": (lambda self, x: (self.norm(self.layer(x)) * self.gamma).relu(), []),
    "layer scale": (lambda self, x: x + self.gamma * self.layer(x), []),
    "two scales": (lambda self, x: x + self.layer(x) * self.gamma * 0.5, []),
    "scaled activation": (lambda self, x: F.silu(self.layer(x)) * 2**0.5, ["aten::mul"]),
    "two scales of an activation": (lambda self, x: F.silu(self.layer(x)) * self.gamma * 2, ["aten::mul"]),
    "sum after the activation": (lambda self, x: x + F.silu(self.norm(self.layer(x))), ["aten::add"]),
    "scaled sum": (lambda self, x: (self.layer(x) + x) * self.gamma, ["aten::mul"]),
    "scale and sum after the activation": (lambda self, x: F.silu(self.layer(x)) * self.gamma + x, ["aten::addcmul"]),
    "norm after the activation": (lambda self, x: self.norm(self.layer(x).relu()), ["aten::addcmul"]),
}


def staged(forward, kind, width=128):
    """Twins with this forward, and an input."""
    if kind == "linear":
        layer, norm = nn.Linear(width, width), nn.BatchNorm1d(width)
        gamma, x = torch.randn(width), torch.randn(64, width)
    else:
        layer, norm, gamma, x = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), torch.randn(4, 1, 1), image()
    return *frozen(net(forward, layer=layer, norm=norm, gamma=nn.Parameter(gamma))), x


@on_routes("auto")
@pytest.mark.parametrize("kind", ["linear", "conv2d"])
@pytest.mark.parametrize("stages", STAGES)
def test_constant_scales_are_folded_and_later_stages_run_in_place(stages, kind):
    forward, rest = STAGES[stages]
    fused, plain, x = staged(forward, kind)
    assert_repeats(fused, plain, x)
    assert [name for name in operators(fused, x) if name != "aten::view"] == [
        LINEAR if kind == "linear" else NEW,
        *rest,
    ]
    for tensors in zip(fused.state_dict().values(), plain.state_dict().values()):
        for tensor in tensors:
            tensor.data.copy_(tensor * 0.5)  # which leaves its version alone
        assert_repeats(fused, plain, x)


@on_routes("triton")
@pytest.mark.parametrize("stages", STAGES)
def test_every_stage_is_one_triton_kernel_on_one_snapshot(stages, triton):
    fused, plain, x = staged(STAGES[stages][0], "conv2d")
    fused, plain, x = fused.to(triton.device), plain.to(triton.device), x.to(triton.device)
    assert_repeats(fused, plain, x)
    triton.launches.clear()
    fused(x)
    assert len(triton.launches) == 1


@on_routes("auto")
@pytest.mark.parametrize("stages", STAGES)
def test_stages_under_autocast_and_in_16_bits(stages):
    fused, plain, x = staged(STAGES[stages][0], "conv2d")
    fused(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(fused(x), plain(x), **BFLOAT16)
    assert_close(fused(x), plain(x), **TOLERANCE)
    assert_close(fused.bfloat16()(x.bfloat16()), plain.bfloat16()(x.bfloat16()), **BFLOAT16)


@on_routes("auto")
def test_a_small_layer_scale_is_not_folded_into_a_float16_weight():
    fused, plain, x = staged(lambda self, x: self.layer(x) * self.gamma, "linear")
    fused.gamma.fill_(2**-20), plain.gamma.fill_(2**-20)
    assert_close(fused.half()(x.half() * 1e3).float(), plain(x * 1e3), rtol=0.01, atol=2e-6)


@on_routes("auto")
@pytest.mark.parametrize("shape", [(6,), (4,), (2, 1, 1, 1), (1, 4, 1, 1), (3, 1, 4, 1, 1), ()])
@pytest.mark.parametrize("activation", [nn.Identity(), nn.Tanh()])
def test_a_scale_that_is_not_one_for_each_channel(shape, activation, monkeypatch):
    def forward(self, x):
        return self.last(self.activation(self.layer(x) * self.gamma).flatten(0, -4))

    monkeypatch.setattr(policy, "LARGEST_REUSED_BYTES", 1)
    gamma, width = nn.Parameter(torch.randn(shape)), 4 if shape == (4,) else 6
    fused, plain = twins(
        net(forward, layer=nn.Conv2d(4, 4, 1), gamma=gamma, activation=activation, last=unit()).eval(), freeze=True
    )
    assert_repeats(fused, plain, image(2, 4, 5, width))
    if len(shape) >= 4:  # the scale gives an unbatched input its batch
        assert_repeats(fused, plain, torch.randn(4, 5, width))


@on_routes("auto")
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, s: (self.norm(self.layer(x)) * s).relu(),
        lambda self, x, s: x + self.norm(self.layer(x)) * s,
        lambda self, x, s: x + self.layer(x) * self.gamma * s,
        lambda self, x, s: self.layer(x).relu() + s,
        lambda self, x, s: (self.layer(x) + s).relu() + x,
    ],
)
def test_operands_that_change_from_call_to_call(forward):
    fused, plain, x = staged(forward, "conv2d")
    for shape in [(2, 4, 1, 1), (2, 4, 1, 1), (6,), (6,), (3, 2, 4, 5, 6), (2, 4, 1, 1)]:
        s = torch.randn(shape)
        assert_close(fused(x, s), plain(x, s), **TOLERANCE)
    assert_close(fused(x, s.double()), plain(x, s.double()), **TOLERANCE)
    with pytest.raises(RuntimeError, match="must match the size"):
        fused(x, torch.randn(7))


@on_routes("auto")
def test_a_layer_scale_beyond_a_permutation():
    def forward(self, x):
        return x + self.gamma * self.layer(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    fused, plain = frozen(net(forward, layer=nn.Linear(128, 128), gamma=nn.Parameter(torch.randn(128, 1, 1))))
    assert_repeats(fused, plain, x := image(2, 128, 8, 4))
    names = operators(fused, x)
    assert LINEAR in names and not {"aten::mul", "aten::add"}.intersection(names)
    assert_repeats(fused, plain, x.contiguous())


@on_routes("auto")
def test_a_scaled_sum_overwrites_a_residual_that_nothing_else_needs():
    def forward(self, x):
        y = self.first(x)
        return y + 0.2 * self.last(self.middle(y))

    fused, plain = frozen(net(forward, first=unit(), middle=unit(), last=nn.Conv2d(4, 4, 1)))
    assert_repeats(fused, plain, x := image())
    assert operators(fused, x) == [NEW, NEW, IN_PLACE]


@on_routes("auto")
@pytest.mark.parametrize(("axes", "transposed"), list(itertools.product([1, 2, 3], [False, True])))
def test_every_convolution_with_batch_norm(axes, transposed):
    def forward(self, x, skip):
        z = self.norm(self.layer(x))
        return F.leaky_relu(z if skip is None else z + skip, 0.2)

    draw, name = random.Random(axes), f"Conv{'Transpose' * transposed}{axes}d"
    for case in range(8):
        options = {key: [draw.randint(1, 2) for _ in range(axes)] for key in ("kernel_size", "stride", "dilation")}
        options |= {"padding": draw.randint(0, 1), "groups": draw.choice([1, 2, 4]), "bias": draw.random() < 0.5}
        options |= {"output_padding": [step - 1 for step in options["stride"]]} if transposed else {}
        model = trained(
            net(forward, layer=getattr(nn, name)(4, 8, **options), norm=getattr(nn, f"BatchNorm{axes}d")(8))
        )
        memory_format = FORMATS[axes if case else 1]
        fused, plain = twins(model.to(memory_format=memory_format), freeze=True)
        x = torch.randn(2, 4, *[5] * axes).contiguous(memory_format=memory_format)
        skip = torch.randn_like(plain.layer(x)) if case % 2 else None
        for _ in range(2):
            assert_close(fused(x, skip), plain(x, skip), check_stride=True, **TOLERANCE)
        names = operators(fused, x, skip)
        assert not any("batch_norm" in each or "sqrt" in each for each in names)
        assert (names[0] == (TRANSPOSED if transposed else NEW)) == (axes > 1 and case > 0), options


@on_routes("auto")
def test_inputs_of_two_sizes_in_turn_are_packed_once():
    fused, _, x = staged(STAGES["scale and sum after the activation"][0], "conv2d")
    fused(x), fused(x[:1])
    assert not any("reorder" in name for input in (x, x[:1], x) for name in operators(fused, input))
