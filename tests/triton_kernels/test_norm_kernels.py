"""The norms' Triton kernels: which run, their walks over many tiles, and their machine code."""

import contextlib

import pytest
import torch

import fusedact
from fusedact.errors import KernelFailure
from fusedact.triton_kernels.common.launch import Launch
from tests.support import harness, ptx

pytest.importorskip("triton")

FORWARD = ["moments_kernel", "statistics_kernel", "pointwise_kernel"]
BACKWARD = ["pointwise_kernel", "pooling_kernel", "pointwise_kernel"]
RUNNING = ("running_mean", "running_var")


def arguments(groups, input, tensor=torch.rand):
    """BatchNorm's if there are no `groups`."""
    vectors = {name: tensor(input.shape[1]) for name in ("weight", "bias", *(() if groups else RUNNING))}
    settings = {"num_groups": groups} if groups else {"training": True}
    return "group_norm" if groups else "batch_norm", {"input": input, "activation": "silu"} | vectors | settings


@pytest.mark.parametrize(
    ("groups", "shape", "memory_format"),
    [
        (None, (2, 20, 13, 11), torch.channels_last),
        (2, (2, 20, 17, 16), torch.channels_last),
        (None, (2, 9, 23, 25), torch.contiguous_format),
        (3, (2, 9, 23, 25), torch.contiguous_format),
        (1, (2, 300), torch.contiguous_format),  # a group is longer than a tile of partial results
    ],
)
def test_programs_walk_several_ragged_tiles(triton, monkeypatch, groups, shape, memory_format):
    for module in "common.tiling", "norm.statistics":
        monkeypatch.setattr(f"fusedact.triton_kernels.{module}.WIDE_SUMMING_PROGRAMS", 4)
    x = (torch.randn(shape) + torch.linspace(0, 5, shape[-1])).contiguous(memory_format=memory_format)
    triton.check(*arguments(groups, x), frozen=RUNNING, kernels=FORWARD + BACKWARD)


def test_eval_mode_is_one_launch(triton):
    op, given = arguments(None, torch.randn(2, 4, 3))
    triton.check(op, given | {"training": False}, frozen=given, kernels=["pointwise_kernel"])


def test_a_constant_channel_normalizes_to_zero(triton):
    x = triton.tensor([0.1, 1234.567]).view(1, 2, 1).repeat(7, 1, 45)
    assert not fusedact.batch_norm(x, None, None, training=True).any()


def test_strided_running_statistics(triton):
    x, running = triton.randn(3, 4, 5), triton.randn(4, 2)
    expected = running.T.contiguous()
    fusedact.batch_norm(x, *running.unbind(1), training=True)
    harness.batch_norm(x, *expected.unbind(), training=True)
    torch.testing.assert_close(running.T, expected)


def test_a_gate_for_each_sample_and_channel_is_summed_inside_the_kernel(triton, monkeypatch):
    sizes, empty = [], torch.empty_strided
    given = {"input": torch.randn(3, 40, 8), "weight": torch.randn(16, 8), "output_scale": torch.randn(3, 1, 16)}
    given = {name: tensor.bfloat16() for name, tensor in given.items()}

    def noting(shape, strides, dtype, device):
        sizes.extend([torch.Size(shape).numel()] * (dtype == torch.float32))
        return empty(shape, strides, dtype=dtype, device=device)

    monkeypatch.setattr(torch, "empty_strided", noting)
    triton.check("linear", given | {"scale": 0.5})
    assert sizes == [3 * 16]


def test_a_kernel_that_fails_leaves_the_statistics(triton, monkeypatch):
    launch = Launch.__call__

    def failing(self, *tensors):
        if self.kernel.__name__ == "pointwise_kernel":
            raise KernelFailure("planted")
        launch(self, *tensors)

    monkeypatch.setattr(Launch, "__call__", failing)
    mean, variance = triton.tensor([0, 0]), triton.tensor([1, 1])
    with pytest.raises(RuntimeError, match="planted"):
        fusedact.batch_norm(triton.randn(3, 2), mean, variance, training=True)
    assert triton.launches == FORWARD[:2]
    assert (mean.tolist(), variance.tolist()) == ([0, 0], [1, 1])


def compiled(target, groups, memory_format, residual=False):
    def images():
        shape = 64, 320, 32, 32
        return torch.empty(shape, dtype=torch.bfloat16, device="meta", memory_format=memory_format, requires_grad=True)

    op, given = arguments(groups, images(), lambda channels: torch.empty(channels, device="meta"))
    given["weight"].requires_grad_(), given["bias"].requires_grad_()
    with fusedact.testing.compiled_for(target) as launches:  # "auto" must pick these kernels for so large a tensor
        y = getattr(fusedact, op)(**given, residual=images() if residual else None)
        y.backward(torch.empty_like(y))
    assert [launch.kernel.name for launch in launches] == FORWARD + BACKWARD
    return launches


@pytest.mark.slow
@pytest.mark.parametrize(
    ("groups", "memory_format", "residual"),
    [(None, torch.channels_last, True), (32, torch.channels_last, False), (None, torch.contiguous_format, False)],
)
def test_hopper_moves_the_images_16_bytes_at_a_time_without_spills(groups, memory_format, residual):
    for launch in compiled("sm_90", groups, memory_format, residual):
        assert not launch.spills and launch.registers <= 128
        if launch.kernel.name in ("moments_kernel", "pointwise_kernel"):
            assert launch.count(r"LDG.*\.128") and not launch.count(r"(LDG|STG).*\.U16|STG.*\.64")
            # In NCHW a thread has two channels, and reads them at once from each of up to six float32 vectors.
            assert launch.count(r"LDG.*\.64") <= (6 if memory_format == torch.contiguous_format else 0)


@pytest.mark.slow
def test_the_kernels_compile_for_amd():
    assert not any(launch.spills for launch in compiled("gfx942", 32, torch.channels_last))


@pytest.mark.slow
@pytest.mark.parametrize(("width", "dtype"), [(128, torch.float32), (2304, torch.bfloat16), (8192, torch.float32)])
def test_rms_norm_moves_16_bytes_at_a_time_without_spills(width, dtype):
    x = torch.empty(2**25 // width, width, dtype=torch.bfloat16, device="meta", requires_grad=True)
    weight = torch.empty(width, dtype=dtype, device="meta", requires_grad=True)
    with fusedact.testing.compiled_for("sm_90") as launches:  # "auto" must pick these kernels for so large a tensor
        fusedact.rms_norm(x, (width,), weight).backward(torch.empty_like(x))
    forward, backward, _ = launches
    assert (forward.kernel.name, backward.kernel.name) == ("rms_norm_kernel", "rms_norm_backward_kernel")
    for launch in forward, backward:
        assert not launch.spills and launch.registers <= 128
        assert launch.count(r"LDG.*\.128") and not launch.count(r"(LDG|STG).*\.U16")


@pytest.mark.slow
@pytest.mark.parametrize("wrong", [None, "rms_norm_kernel", "rms_norm_backward_kernel"])
def test_rms_norm_is_checked_at_first_use(executor, wrong):
    x, weight = torch.randn(3, 40).bfloat16().requires_grad_(), torch.randn(40, requires_grad=True)

    def edit(text):
        return text.replace("add.f32", "sub.f32") if f".entry {wrong}(" in text else text

    refusal = pytest.raises(RuntimeError, match=f"{wrong} .* does not match") if wrong else contextlib.nullcontext()
    with ptx.executed_for("sm_90", edit=edit), ptx.checked(), fusedact.options(route="triton"), refusal:
        fusedact.rms_norm(x, (40,), weight, activation="relu").backward(x.detach())
