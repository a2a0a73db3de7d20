"""The executor itself: plain kernels must give right results, and each planted fault must be caught."""

import math
import re
from functools import partial

import pytest
import torch

import fusedact
from fusedact.bench.accuracy import on_the_triton_route
from fusedact.language import TensorDescriptor, jit, tl
from fusedact.triton_kernels.common.tiling import Choice
from tests.support.ptx import Fault, build, executed_for


@jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@jit
def softmax_kernel(x, out, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * n + i, i < n, -float("inf"))
    e = tl.exp(row - tl.max(row))
    tl.store(out + tl.program_id(0) * n + i, e / tl.sum(e), i < n)


@jit
def pointer_kernel(a, b, out, M, N, K, am, ak, bk, bn):
    m, n = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None], tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    acc = tl.zeros((64, 64), tl.float32)
    for first in range(0, K, 32):
        k = first + tl.arange(0, 32)
        x = tl.load(a + m * am + k[None, :] * ak, (m < M) & (k[None, :] < K), 0.0)
        acc = tl.dot(x, tl.load(b + k[:, None] * bk + n * bn, (n < N) & (k[:, None] < K), 0.0), acc)
    tl.store(out + m * N + n, acc, (m < M) & (n < N))


@jit
def tma_kernel(a, b, out, K):
    m, n = tl.program_id(0) * 64, tl.program_id(1) * 64
    acc = tl.zeros((64, 64), tl.float32)
    for k in range(0, K, 64):
        acc = tl.dot(a.load([m, k]), b.load([k, n]), acc)
    out.store([m, n], acc)


def whole_numbers(*shape, dtype):
    """Their products are exact, so a result must be right in every bit."""
    return torch.randint(-4, 5, shape).to(dtype)


def add():
    x, y, out = torch.randn(1008).bfloat16(), torch.randn(1008).bfloat16(), torch.full((1008,), math.nan).bfloat16()
    add_kernel[(1,)](x, y, out, 1008, 1024)
    assert torch.equal(out, x + y)


def softmax():
    x, out = torch.randn(7, 777), torch.full((7, 777), math.nan)
    softmax_kernel[(7,)](x, out, 777, 1024)
    torch.testing.assert_close(out, x.double().softmax(1).float(), rtol=2e-6, atol=0)


def pointer_matmul(dtype=torch.float16, transposed=False):
    a, b = whole_numbers(80, 208, dtype=dtype), whole_numbers(208, 112, dtype=dtype)
    out = torch.full((80, 112), math.nan)
    a, b = (a.T.contiguous().T, b.T.contiguous().T) if transposed else (a, b)
    pointer_kernel[(2, 2)](a, b, out, 80, 112, 208, *a.stride(), *b.stride())
    assert torch.equal(out, a.float() @ b.float())


def tma_matmul():
    a, b = whole_numbers(75, 392, dtype=torch.bfloat16), whole_numbers(392, 104, dtype=torch.bfloat16)
    out = torch.full((75, 104), math.nan)
    tma_kernel[(2, 2)](*(TensorDescriptor.from_tensor(tensor, [64, 64]) for tensor in (a, b, out)), 392)
    assert torch.equal(out, a.float() @ b.float())


def pingpong():
    a, b = whole_numbers(2100, 136, dtype=torch.float16), whole_numbers(136, 136, dtype=torch.float16)
    with on_the_triton_route(Choice("pingpong")):
        assert torch.equal(fusedact.linear(a, b), (a.float() @ b.float().T).half())


def replace(pattern, replacement, count=0):
    def edit(ptx):
        edited = re.sub(pattern, replacement, ptx, count=count)
        if edited == ptx:
            pytest.fail(f"The PTX has no {pattern}")  # which no fallback catches
        return edited

    return edit


def drop(opcode):
    return replace(rf"(@%p\d+ )?{opcode}[^;]*;", "")


def other_swizzle(match):
    """A matrix descriptor's top bits say 128 bytes. Make them say 64."""
    return str(int(match[0]) + 2**62) if int(match[0]) >> 62 == 1 else match[0]


SOUND = {
    "vector add": ("sm_90", add, "add_kernel"),
    "softmax": ("sm_90", softmax, "softmax_kernel"),
    "wgmma": ("sm_90", pointer_matmul, "pointer_kernel"),
    "wgmma, transposed": ("sm_90", partial(pointer_matmul, torch.bfloat16, True), "pointer_kernel"),
    "wgmma, TF32": ("sm_90", partial(pointer_matmul, torch.float32), "pointer_kernel"),
    "TMA": ("sm_90", tma_matmul, "tma_kernel"),
    "mma": ("sm_80", pointer_matmul, "pointer_kernel"),
    "mma, TF32": ("sm_80", partial(pointer_matmul, torch.float32, True), "pointer_kernel"),
    "ping-pong": ("sm_90", pingpong, "matmul_pingpong"),
}

# Each fault has its program, its edit of the PTX, and what the executor must say. None stands for a wrong result.
PLANTED = {
    "a mask that is one too wide": (add, replace(r"setp\.lt\.s32", "setp.le.s32"), "out of bounds"),
    "a misaligned vector": (add, replace(r"(ld\.global\.v4[^\]]*\+ )0", r"\g<1>2", 1), "misaligned"),
    "a store that is left out": (add, drop(r"st\.global"), None),
    "an unknown instruction": (add, replace(r"\bret;", "nanosleep.u32 1; ret;"), "unknown instruction"),
    "an unknown modifier": (add, replace(r"ld\.global", "ld.global.strange"), "unknown modifier"),
    "no barrier in a reduction": (softmax, replace(r"bar\.sync\s+0;", "", 1), "no barrier"),
    "no wait for cp.async": (pointer_matmul, replace(r"cp\.async\.wait_group\s+[1-9];", ""), "before the wait"),
    "no wait for wgmma": (tma_matmul, drop(r"wgmma\.wait_group"), "before the wait"),
    "no wait for a tensor load": (
        tma_matmul,
        replace(r"mbarrier\.try_wait\S+ (\w+),[^;]*;", r"mov.pred \1, 1;"),
        "race on shared",
    ),
    "no wait for a tensor store": (tma_matmul, drop(r"cp\.async\.bulk\.wait_group"), "tensor store still reads"),
    "no proxy fence": (tma_matmul, drop(r"fence\.proxy"), "no fence"),
    "a wrong swizzle": (tma_matmul, replace(r"\b\d{19}\b", other_swizzle), None),
    "a wrong count of bytes": (tma_matmul, replace(r"(expect_tx.*), 16384", r"\1, 16400"), "deadlock"),
    "a store buffer reused too soon": (pingpong, replace(r"(bulk\.wait_group\.read\s+)1", r"\g<1>2"), "race on shared"),
    "a slot freed too soon": (pingpong, replace(r"(wgmma\.wait_group\S+\s+)1", r"\g<1>2"), "race on shared"),
    "no arrivals from the consumers": (pingpong, drop(r"mbarrier\.arrive\.shared"), "deadlock"),
    "too many registers": (pingpong, replace(r"(setmaxnreg\.inc\S+\s+)240", r"\g<1>248"), "deadlock"),
}


@pytest.mark.parametrize(("target", "program", "kernel"), SOUND.values(), ids=SOUND)
def test_a_sound_kernel_gives_the_right_result(executor, target, program, kernel):
    with executed_for(target) as launches:
        program()
    assert [launch.name for launch in launches] == [kernel]


@pytest.mark.parametrize(("program", "edit", "message"), PLANTED.values(), ids=PLANTED)
def test_a_planted_fault_is_caught(executor, program, edit, message):
    with executed_for("sm_90", edit=edit), pytest.raises(Fault if message else AssertionError, match=message):
        program()


def test_it_takes_turns_with_the_other_contexts(executor):
    x = torch.randn(8, 24)
    for _ in range(2):
        with executed_for("sm_80") as executed:
            assert torch.equal(fusedact.apply_activation(x, "relu"), x.relu())
        with fusedact.testing.interpreted():
            assert torch.equal(fusedact.apply_activation(x, "relu"), x.relu())
        with fusedact.testing.compiled_for("sm_80") as compiled, fusedact.options(route="triton"):
            fusedact.apply_activation(x.to("meta"), "relu")
        assert len(executed) == 1 and compiled[0].registers > 0


def test_without_a_compiler_it_says_so(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "C++20 compiler" in build.obstacle()
