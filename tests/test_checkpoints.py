"""A checkpoint's recomputation reads what its own forward wrote."""

import torch
from torch.utils.checkpoint import checkpoint

from fusedact.checkpoints import current_journal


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


def test_there_is_no_journal_outside_a_checkpoint():
    assert current_journal() is None
    with torch.autograd.graph.save_on_cpu():
        assert current_journal() is None
