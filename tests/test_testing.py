"""The tools that the kernel tests rely on must themselves catch what they claim to."""

import pytest
import torch

import fusedact
from fusedact.language import TensorDescriptor, jit, tl
from fusedact.testing import compiled_for, interpreted

errors = pytest.importorskip("triton.runtime.errors")


@jit
def touch(ptr, offset, ACCESS: tl.constexpr):
    pointers = ptr + offset + tl.arange(0, 8)
    if ACCESS == "load":
        tl.load(pointers)
    elif ACCESS == "store":
        tl.store(pointers, 7.0)
    else:
        tl.atomic_add(pointers, 7.0)


@jit
def fill(desc):
    desc.store([0, 0], tl.full((8, 8), 1.0, tl.float32))


@jit
def gated_loop(a_desc, b_desc, c_desc, tiles, steps):
    for tile in tl.range(tiles, flatten=True):
        first, second = tl.zeros((128, 128), tl.float32), tl.zeros((128, 128), tl.float32)
        for step in range(steps):
            a = a_desc.load([tile * 128, step * 64])
            first = tl.dot(a, b_desc.load([0, step * 64]).T, first)
            second = tl.dot(a, b_desc.load([128, step * 64]).T, second)
        c_desc.store([tile * 128, 0], (first * second).to(tl.float16))


@pytest.mark.parametrize("access", ["load", "store", "atomic"])
@pytest.mark.parametrize(("view", "offset"), [(slice(8, 16), 1), (slice(8, 16), -1), (slice(0, 32, 2), 0)], ids=str)
def test_a_stray_access_is_refused(access, view, offset):
    buffer = torch.zeros(32)
    with interpreted(), pytest.raises(errors.InterpreterError, match="out of bounds"):
        touch[(1,)](buffer[view], offset, access)
    assert not buffer.any()


def test_a_descriptor_larger_than_its_tensor_is_refused():
    with interpreted(), pytest.raises(errors.InterpreterError, match="out of bounds"):
        fill[(1,)](TensorDescriptor(torch.zeros(8, 8)[:4], [8, 8], [8, 1], [8, 8]))


def test_the_contexts_end_cleanly():
    x = torch.ones(2, 2)
    with fusedact.record() as calls:
        with interpreted():
            fusedact.linear(x, x)
        with compiled_for("sm_80"), fusedact.options(route="triton"):
            fusedact.linear(x.to("meta"), x.to("meta"))
        fusedact.linear(x, x)
        fusedact.linear(x.to("meta"), x.to("meta"))
    assert [call.route for call in calls] == ["triton", "triton", "unfused", "unfused"]


def run_gated_loop(stages):
    matrix = torch.empty(256, 256, device="meta", dtype=torch.float16)
    descriptors = [TensorDescriptor.from_tensor(matrix, block) for block in ([128, 64], [128, 64], [128, 128])]
    gated_loop[(1,)](*descriptors, 2, 4, num_stages=stages, num_warps=8)


def test_serialised_tensor_cores_are_seen():
    with compiled_for("sm_90") as launches:
        run_gated_loop(stages=3)
    assert launches[0].serialised and 0 < launches[0].registers <= 255


def test_too_much_shared_memory_is_refused():
    with compiled_for("sm_90"), pytest.raises(errors.OutOfResources):
        run_gated_loop(stages=6)


def test_an_unknown_target():
    with pytest.raises(ValueError, match=r"Unknown target 'h100'.*sm_90"), compiled_for("h100"):
        pass
