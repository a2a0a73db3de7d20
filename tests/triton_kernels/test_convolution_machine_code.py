"""What an H100 would launch for conv1d, conv3d and the transposed convolutions, compiled for it and read back."""

import pytest
import torch

import fusedact
from fusedact.testing import compiled_for

pytest.importorskip("triton")

WIDE_LOADS, NARROW_LOADS = r"UTMALDG|LDG.*\.128", r"LDG\.E\.U16"


def tensor(*shape, channels_last=False):
    empty = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    return empty.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else empty


def launched(op, input, weight, training=False, route="triton", target="sm_90", **geometry):
    """By kernel name. None may spill."""
    with compiled_for(target) as launches, fusedact.options(route=route):
        factors = input.requires_grad_(training), weight.requires_grad_(training)
        y = getattr(fusedact, op)(*factors, **geometry, activation="silu")
        if training:
            y.backward(torch.empty_like(y))
    assert not any(launch.spills or launch.serialised for launch in launches)
    return [launch for launch in launches if launch.kernel.name != "total_kernel"]


def depthwise(taps, transposed, **keywords):
    x, causal = tensor(8, 512, 2048, channels_last=transposed), ((taps - 1, 0),)
    return launched("conv1d", x, tensor(512, 1, taps), training=True, padding=causal, groups=512, **keywords)


def names(launches):
    return [launch.kernel.name for launch in launches]


@pytest.mark.parametrize("taps", [4, pytest.param(31, marks=pytest.mark.slow)])
def test_a_contiguous_depthwise_sequence_loads_only_its_filter_by_element(taps):
    forward, _, d_input, d_weight = launches = depthwise(taps, transposed=False)
    assert names(launches) == ["sequence_kernel", "pointwise_kernel", "sequence_kernel", "sequence_weight_kernel"]
    for launch, narrow in [(forward, taps), (d_input, taps), (d_weight, 0)]:
        assert launch.count(WIDE_LOADS) >= 2 and launch.count(NARROW_LOADS) == narrow
    assert forward.shared_memory == d_input.shared_memory == 0  # taking vectors apart moves no data


@pytest.mark.parametrize("taps", [4, pytest.param(31, marks=pytest.mark.slow)])
def test_a_transposed_depthwise_sequence_is_read_along_its_channels(taps):
    forward, *_ = launches = depthwise(taps, transposed=True)
    assert names(launches) == ["depthwise_kernel", "pointwise_kernel", "sequence_kernel", "depthwise_weight_kernel"]
    assert all(launch.count(WIDE_LOADS) for launch in launches) and not forward.count(NARROW_LOADS)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_the_sequence_kernels_compile_for_other_gpus(target):
    assert "sequence_weight_kernel" in names(depthwise(4, transposed=False, target=target))


def test_a_transposed_dense_sequence_reaches_the_tensor_cores_in_vectors():
    x = tensor(16, 128, 8192, channels_last=True)
    (launch,) = launched("conv1d", x, tensor(128, 128, 7), padding=3)
    assert launch.kernel.name == "convolution_kernel" and launch.count("HGMMA")
    assert launch.count(r"LDGSTS.*\.128") and not launch.count(NARROW_LOADS)


@pytest.mark.parametrize(
    ("op", "input", "weight", "geometry"),
    [
        ("conv1d", (16, 128, 8192), (128, 128, 7), {"padding": 3}),  # its shifted windows are not aligned
        ("conv3d", (16, 64, 8, 28, 28), (64, 64, 3, 3, 3), {"padding": 1}),
        ("conv_transpose1d", (16, 256, 1024), (256, 128, 8), {"stride": 4, "padding": 2}),
    ],
)
def test_auto_follows_the_vendors_kernel_with_one_pass_of_vectors(op, input, weight, geometry):
    bias = tensor(weight["transpose" in op])
    (launch,) = launched(op, tensor(*input), tensor(*weight), route="auto", bias=bias, **geometry)
    assert launch.kernel.name == "pointwise_kernel"
    assert launch.count(WIDE_LOADS) >= max(1, launch.count(NARROW_LOADS))  # only the bias is loaded by element


@pytest.mark.slow
@pytest.mark.parametrize(("op", "channels_last"), [("conv1d", False), ("conv3d", True), ("conv_transpose2d", False)])
def test_one_tap_takes_the_tma_matmul(op, channels_last):
    sizes = {1: [4096], 2: [64, 64], 3: [16, 16, 16]}[int(op[-2])]
    x, weight = tensor(16, 256, *sizes, channels_last=channels_last), tensor(256, 256, *[1] * len(sizes))
    (launch,) = launched(op, x, weight)
    assert launch.kernel.name == "matmul_tma" and launch.count("HGMMA") and launch.count("UTMALDG")
