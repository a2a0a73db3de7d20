"""A block in inference goes through its rows in chunks."""

import math
import random

import pytest
import torch

import fusedact
from fusedact.backends.chunks import chunks
from fusedact.policy import chunking as cost
from fusedact.policy.decision import Decision
from fusedact.policy.plan import Plan
from fusedact.policy.timing import peak_memory
from tests.support.harness import strided


@pytest.fixture
def tiny_chunks(monkeypatch):
    """Ten rows at a time, for a hidden layer of 24 float32 values."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    limits = {"CPU_CHUNK_BYTES": 0, "CPU_CHUNK_ROWS": 10, "GPU_CHUNK_BYTES": 10 * 24 * 4, "GPU_CHUNK_COST": math.inf}
    for name, value in limits.items():
        monkeypatch.setattr(cost, name, value)


@pytest.mark.parametrize("shape", [(1,), (100,), (7, 3), (3, 25), (1, 64, 1), (5, 4, 3), (2, 11, 6)])
def test_chunks_cover_every_row_once(shape):
    visits = torch.zeros(shape)
    for starts, sizes in chunks(shape, 10):
        assert 0 < math.prod(sizes) <= 10
        visits[tuple(slice(start, start + size) for start, size in zip(starts, sizes))] += 1
    assert (visits == 1).all()


@pytest.mark.parametrize("seed", range(8))
def test_any_layout_and_any_operand_that_broadcasts(fused, tiny_chunks, seed):
    rng = random.Random(seed)
    rows = rng.choice([(23,), (7, 3), (2, 13), (3, 2, 4)])

    def operand(width):
        shape = [size if rng.random() < 0.6 else 1 for size in (*rows, width)]
        return strided(rng, shape[rng.randrange(len(shape)) :], torch.float32)

    first, last = (24, 5), (6, 24)
    if seed % 2:
        op, weights = "mlp", {"weight1": first, "weight2": last}
        biases = {"bias1": operand(24), "bias2": operand(6)}
    else:
        op, weights = "gated_mlp", {"gate_weight": first, "up_weight": first, "down_weight": last}
        biases = {"up_bias": operand(24)}
    arguments = {name: torch.randn(shape) / 3 for name, shape in weights.items()} | biases
    arguments |= {"input": strided(rng, (*rows, 5), torch.float32), "activation": "gelu"}
    arguments |= {"output_scale": operand(6) if seed % 3 else 0.5, "residual": strided(rng, (*rows, 6), torch.float32)}
    with fusedact.record() as calls:
        fused.check(op, arguments, frozen=arguments)
    assert "chunks of rows" in calls[0].reason


def test_peak_memory_does_not_grow_with_the_rows(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    first, last = torch.randn(256, 16), torch.randn(16, 256)

    def beyond_the_output(rows):
        x = torch.randn(rows, 16)
        return peak_memory(lambda: fusedact.mlp(x, first, None, last, None, activation="gelu"), x.device) - x.nbytes

    assert 0 < beyond_the_output(40960) <= beyond_the_output(4096) < 4096 * 256 * 4 / 2


@pytest.mark.parametrize(("width", "rows", "chunked"), [(128, 1024, True), (256, 4095, False), (256, 4096, True)])
def test_a_wide_block_on_a_cpu_takes_larger_chunks(monkeypatch, width, rows, chunked):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    x, first, last = torch.randn(rows, width), torch.randn(512, width), torch.randn(width, 512)
    with fusedact.options(route="library"), fusedact.record() as calls:
        fusedact.mlp(x, first, None, last, None, activation="gelu")
    assert ("chunks of rows" in calls[0].reason) == chunked


@pytest.mark.parametrize(
    ("rows", "width", "hidden", "training", "chunked"),
    [
        (131072, 4096, 14336, False, True),
        (131072, 4096, 14336, True, False),
        (8192, 4096, 14336, False, False),
        (2**20, 768, 3072, False, False),  # the copy of each chunk's result would cost more than 2%
    ],
)
def test_a_gpu_takes_chunks_only_where_they_are_nearly_free(rows, width, hidden, training, chunked):
    pytest.importorskip("triton")
    shapes = (rows, width), (hidden, width), (hidden, width), (width, hidden)
    tensors = [torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=training) for shape in shapes]
    with fusedact.testing.compiled_for("sm_90"):
        with fusedact.options(route="unfused"), fusedact.record() as calls:
            fusedact.gated_mlp(*tensors)
        assert ("chunks of rows" in Plan(calls[0].problem, Decision("library", ""), forced=True).reason) == chunked


def test_chunks_follow_the_number_of_threads():
    x, first, second = torch.ones(8192, 8), torch.ones(512, 8), torch.ones(8, 512)
    threads = torch.get_num_threads()
    try:
        with fusedact.record() as calls:
            for count in (1, 2):
                torch.set_num_threads(count)
                fusedact.mlp(x, first, None, second, None, activation="relu")
    finally:
        torch.set_num_threads(threads)
    assert ["16 chunks" in calls[0].reason, "8 chunks" in calls[1].reason] == [True, True]
