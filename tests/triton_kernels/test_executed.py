"""The kernels as Triton compiles them for a GPU, run in the PTX executor."""

import pytest
import torch

from benchmarks.kernel_cases import cases
from tests.support.ptx import cases as kernel_cases
from tests.support.ptx import sweep
from tests.support.ptx.problems import Problem, family_of, problem_of

pytestmark = pytest.mark.usefixtures("executor")

CASES = [
    pytest.param(case, target, id=f"{case.name}, {target}")
    for target in ("sm_90", "sm_80")
    for case in cases(full=False)
    if kernel_cases.applies(case, target)
]
# For each target, every family once with round sizes, and once with cropped operands too. The seeds are pinned because
# a rounding at a ReLU's kink can flip a gradient.
SEEDS = [("sm_90", seed) for seed in range(12, 36)] + [("sm_80", seed) for seed in range(48, 72)]


@pytest.mark.slow
@pytest.mark.parametrize(("case", "target"), CASES)
def test_every_kernels_case(case, target):
    assert kernel_cases.verdict(case, target).failure is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "seed"), SEEDS, ids=[f"{target}, {family_of(seed)} {seed}" for target, seed in SEEDS]
)
def test_random_calls(target, seed):
    assert sweep.verdict(problem_of(seed), target, seed).failure is None


def noise(*shape):
    return torch.randn(shape).bfloat16()


def dense_2x2():
    return "conv2d", {"input": noise(1, 16, 16, 16), "weight": noise(16, 16, 2, 2), "padding": "same"}


def depthwise(taps):
    """The residual is cropped: its pixels are not aligned, and their offsets take a second remainder."""
    x, skip = (noise(*shape).permute(0, 3, 1, 2) for shape in [(2, 16, 16, 16), (2, 17, 16, 19)])
    arguments = {"input": x, "weight": noise(16, 1, taps, taps), "padding": "same", "residual": skip[:, :16, :16]}
    return "depthwise_conv2d", arguments


REMAINDERS = {
    "a tap's column": ("convolution_kernel", dense_2x2),
    "a sliding window's column": ("sliding_kernel", lambda: depthwise(3)),
    "a strip's column": ("depthwise_kernel", lambda: depthwise(7)),
}


@pytest.mark.parametrize(("kernel", "call"), REMAINDERS.values(), ids=REMAINDERS)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_loads_stay_aligned_after_a_remainder_of_a_remainder(kernel, call):
    """Without `tile.remainder`, each of these is a fault on Triton 3.6."""
    verdict = sweep.verdict(Problem(*call(), training=False), "sm_90")
    assert (verdict.failure, verdict.kernels) == (None, [kernel])
