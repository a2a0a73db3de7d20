"""A checkpoint's recomputation reads what its own forward wrote."""

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import fusedact
from fusedact.checkpoints import current_journal, safe_from_edits
from fusedact.ops.lora import LORA_LINEAR


def test_each_recomputation_reads_its_own_forwards_decisions():
    read = []

    def region(x, name):
        journal = current_journal()
        for index in range(2):
            if journal.is_recomputation:
                read.append(journal.read("decider"))
            else:
                journal.write("decider", f"{name}{index}")
        return x.sin()

    y = torch.ones(1, requires_grad=True)
    for name in "ab":
        y = checkpoint(region, y, name, use_reentrant=False)
    for _ in range(2):
        y.backward(retain_graph=True)
    assert read == ["b0", "b1", "a0", "a1"] * 2


@pytest.mark.parametrize("edits", [False, True])
def test_only_a_recomputation_copies_and_only_what_was_overwritten(edits):
    copied, storages = [], []

    def region(x):
        x = x * 2
        copied.append(safe_from_edits(LORA_LINEAR, LORA_LINEAR.arrange(input=x))[0] is not x)
        storages.append(StorageWeakRef(x.untyped_storage()))
        if edits:
            x[0] += 1
        return x.sin()

    y = checkpoint(region, torch.ones(2, requires_grad=True), use_reentrant=False)
    assert storages[0].expired()
    y.sum().backward()
    assert copied == [False, edits]


def test_a_frozen_heads_input_may_be_overwritten():
    x, weight, bias, target = torch.randn(6, 8), torch.randn(5, 8), torch.randn(5), torch.randint(5, (6,))

    def gradient(loss):
        def region(bias):
            hidden = x * 2
            losses = loss(hidden, bias)
            return (losses + hidden.add_(1).sum(1)).sin().sum()

        return torch.autograd.grad(checkpoint(region, bias.requires_grad_(), use_reentrant=False), bias)

    with fusedact.options(route="library"):
        got = gradient(
            lambda hidden, bias: fusedact.linear_cross_entropy(hidden, weight, target, bias, reduction="none")
        )
    expected = gradient(lambda hidden, bias: F.cross_entropy(F.linear(hidden, weight, bias), target, reduction="none"))
    torch.testing.assert_close(got, expected)


def test_there_is_no_journal_outside_a_checkpoint():
    assert current_journal() is None
    with torch.autograd.graph.save_on_cpu():
        assert current_journal() is None
