"""A wrong or unsteady candidate never wins, however fast it is, and a correct one is never left out."""

import itertools
import warnings

import pytest
import torch

import fusedact
from fusedact import tuning
from fusedact.activations import TABLE
from fusedact.policy import cache, samples, timing
from fusedact.policy.cache import Name
from fusedact.tuning import checks
from fusedact.tuning.candidates import candidates, planned
from tests.support.harness import DTYPES

SUSPECT = Name("library", "suspect")


def layer(activation="relu", dtype=torch.float32, *, sizes=(40, 300, 24), grad=True):
    rows, inner, outer = sizes
    shapes = (rows, inner), (outer, inner), (outer,)
    tensors = [torch.ones(shape, dtype=dtype, requires_grad=grad) for shape in shapes]
    slope = {"prelu_weight": torch.ones(1, dtype=dtype, requires_grad=grad)} if activation == "prelu" else {}
    return recorded(lambda: fusedact.linear(*tensors, activation=activation, **slope))


def recorded(call):
    with fusedact.options(route="unfused"), fusedact.record() as calls:
        call()
    return calls[0]


def faults(problem, runs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sample = samples.draw(problem, samples.in_domain(problem, samples.NORMAL))
        passed = checks.passing(problem, runs, sample)
    messages = [str(warning.message) for warning in caught if "tune left out" in str(warning.message)]
    assert len(passed) + len(messages) == len(runs)
    return messages


def real_faults(problem):
    return faults(problem, {winner: planned(problem, winner) for winner in candidates(problem)})


def with_hook(run, position, hook):
    """`run`, with the gradient of one operand passed through `hook`."""

    def altered(*operands):
        operands = list(operands)
        operands[position] = operands[position].view_as(operands[position])
        operands[position].register_hook(hook)
        return run(*operands)

    return altered


def drifting():
    """A function that moves its argument by a rounding or two, differently in each call."""
    calls = itertools.count()
    return lambda tensor: tensor * (1 + next(calls) % 3 * torch.finfo(tensor.dtype).eps)


def one_wrong_element(tensor):
    wrong = torch.zeros_like(tensor)
    wrong[-1, -1] = tensor.detach().nan_to_num(0, 0, 0).abs().max() / 8
    return tensor + wrong


@pytest.mark.parametrize("name", TABLE)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_correct_candidates_pass_with_every_activation(name, dtype):
    assert real_faults(layer(name, dtype).problem) == []


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", ["relu", "gelu", "sqrt"])
def test_correct_candidates_pass_for_blocks_convolutions_and_single_sums(dtype, activation):
    def ones(*shape):
        return torch.ones(shape, dtype=dtype, requires_grad=True)

    options = {"activation": activation}
    for call in [
        lambda: fusedact.mlp(ones(70, 48), ones(96, 48), ones(96), ones(48, 96), ones(48), **options),
        lambda: fusedact.gated_mlp(ones(70, 48), ones(96, 48), ones(96, 48), ones(48, 96), **options),
        lambda: fusedact.conv2d(ones(2, 40, 6, 6), ones(8, 40, 3, 3), ones(8), scale=ones(8), **options),
        lambda: fusedact.conv2d(ones(2, 40, 6, 6), ones(8, 40, 1, 1), residual=torch.ones(2, 8, 6, 6), **options),
        lambda: fusedact.linear(ones(500, 9), ones(1, 9), ones(1), **options),
        lambda: fusedact.linear(ones(5, 0), ones(3, 0), ones(3), **options),
        lambda: fusedact.bias_activation(ones(30, 8), ones(8), **options),
    ]:
        assert real_faults(recorded(call).problem) == []


@pytest.mark.parametrize("activation", ["relu6", "gelu", "floor", "log"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_triton_kernels_pass(triton, activation, dtype):
    problem = layer(activation, dtype, sizes=(20, 72, 24)).problem._replace(
        device=torch.empty(0).to(triton.device).device
    )
    assert faults(problem, {SUSPECT: planned(problem, Name("triton"))}) == []
    assert "matmul_pointer" in triton.launches


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", ["relu", "log", "asin", "acosh"])
def test_one_wrong_element_is_found_in_the_result_or_a_gradient(activation, dtype):
    problem = layer(activation, dtype).problem
    right = problem.op.unfused(problem)
    (fault,) = faults(problem, {SUSPECT: lambda *operands: one_wrong_element(right(*operands))})
    assert "the result is off by" in fault
    (fault,) = faults(problem, {SUSPECT: with_hook(right, 1, one_wrong_element)})
    assert "the gradient of weight is off by" in fault


def test_a_float32_result_that_has_only_16_bits_is_found():
    problem = layer("gelu", grad=False).problem
    right = problem.op.unfused(problem)
    (fault,) = faults(problem, {SUSPECT: lambda *operands: right(*operands).half().float()})
    assert "the result is off by" in fault


def test_a_gradient_may_vary_only_where_eagers_does(monkeypatch):
    problem = layer().problem
    right = problem.op.unfused(problem)
    unsteady = with_hook(right, 1, drifting())
    (fault,) = faults(problem, {SUSPECT: unsteady})
    assert "the gradient of weight differs from one run to the next" in fault

    monkeypatch.setattr(type(problem.op), "unfused", lambda *_: with_hook(right, 1, drifting()))
    assert faults(problem, {SUSPECT: unsteady}) == []
    (fault,) = faults(problem, {SUSPECT: with_hook(right, 0, drifting())})
    assert "the gradient of input differs" in fault


def refuse(tensor):
    raise RuntimeError("could not create a primitive")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (one_wrong_element, "is off by"),
        (lambda y: y * torch.nan, "is off by inf"),
        (drifting(), "differs from one run to the next"),
        (refuse, "could not create a primitive"),
    ],
)
def test_the_fastest_candidate_loses_if_it_fails_a_check(monkeypatch, spoil, cause):
    def spoiled(problem, winner):
        run = planned(problem, winner)
        return (lambda *operands: spoil(run(*operands))) if winner == SUSPECT else run

    def race(steps, *_):
        return {winner: timing.Timing(*[1.0 if winner == SUSPECT else 2.0] * 2) for winner in steps}

    monkeypatch.setattr(tuning, "candidates", lambda *_, **__: [SUSPECT])
    monkeypatch.setattr(tuning, "planned", spoiled)
    monkeypatch.setattr(tuning, "race", race)
    call = layer(grad=False)
    with pytest.warns(RuntimeWarning, match=f"candidate 'library, suspect' for <linear.*{cause}"):
        fusedact.tune([call])
    assert cache.lookup(call.problem).route == "unfused"
