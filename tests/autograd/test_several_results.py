"""An op may have several results and integer operands. Dispatch and autograd need no code of their own for it."""

import pytest
import torch
from torch.testing import assert_close

import fusedact
from fusedact.backends.candidate import Candidate, Forward, Name
from fusedact.backends.eager import candidates
from fusedact.dispatch import dispatch
from fusedact.ir import RESULT, Epilogue
from fusedact.ops.base import Op, Work


class PickAndSquare(Op):
    name, operands, factors, integers = "pick_and_square", ("input", "index"), ("input",), ("index",)
    results, epilogue, has_products = (RESULT, "square"), Epilogue(), False

    def outputs(self, activation, operands, wanted, device):
        return dict.fromkeys(self.results, operands["input"])

    def saved(self, problem):
        return ["input", "index"]

    def reference(self, activation, input, index):
        return input[index], input.square()

    def backward(self, problem):
        def run(saved, grads):
            return {"input": (2 * saved["input"] * grads["square"]).index_add(0, saved["index"], grads[RESULT])}

        return run

    def work(self, problem):
        return Work("pointwise", 0, 0, 0, 2)


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_each_result_has_its_gradient(monkeypatch, used):
    op, name = PickAndSquare(), Name("library")
    forward = Forward(lambda *operands: op.reference(None, *operands), "its reference")
    monkeypatch.setattr(candidates, "forwards", lambda problem: iter([Candidate(name, lambda: forward)]))
    monkeypatch.setattr(candidates, "backwards", lambda problem: iter([Candidate(name, lambda: op.backward(problem))]))
    x, index = torch.randn(4, requires_grad=True), torch.tensor([3, 3, 0, 1])
    with fusedact.options(route="library"):
        ours, theirs = dispatch(op, None, (x, index)), op.reference(None, x, index)
        with pytest.raises(TypeError, match=r"index is torch\.float32, but must be torch\.int64"):
            dispatch(op, None, (x, x))
    assert ours[0].grad_fn.name() == "FusedLayerFunctionBackward"
    assert_close(*(torch.autograd.grad(sum(results[i].sin().sum() for i in used), x) for results in (ours, theirs)))
