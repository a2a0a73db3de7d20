"""What `compare` measures and prints. No test here depends on how long anything takes."""

import dataclasses
import itertools
import math

import pytest
import torch
from torch import nn

import fusedact
from fusedact.comparing import contest
from fusedact.comparing.result import Cost
from fusedact.policy import timing

pytestmark = [pytest.mark.usefixtures("_on_the_library_route"), pytest.mark.filterwarnings("error:Two eager runs")]

X = torch.linspace(-1, 1, 512).view(64, 8)


@pytest.fixture
def _on_the_library_route():
    with fusedact.options(route="library"):
        yield


def mlp():
    return nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 4), nn.Dropout(0.5))


def is_fused(model):
    return fusedact.explain(model).applied


def compare(model, step, **options):
    return fusedact.compare(model, step, seconds=0, **options)


def test_the_turns_alternate_and_only_the_fused_ones_call_our_ops():
    model, turns = mlp(), []

    def step(model):
        with fusedact.record() as calls:
            y = model(X)
        turns.append(bool(calls))
        return y

    compare(model, step)
    assert sum(a != b for a, b in itertools.pairwise(turns)) >= timing.MIN_ROUNDS
    assert turns[:3] == [False, False, True]


def test_a_model_that_is_fused_already_still_has_eager_turns():
    model, turns = fusedact.fuse(mlp()), []

    def step(model):
        with fusedact.record() as calls:
            y = model(X)
        turns.append(bool(calls))
        return y

    compare(model, step)
    assert turns[:3] == [False, False, True]


def test_options_reach_fuse():
    model = nn.Sequential(mlp(), mlp()[:2].insert(0, nn.Linear(4, 8)))
    with fusedact.record() as calls:
        compare(model, lambda model: model(X), exclude=["0"])
    assert calls and {call.problem.op.name for call in calls} == {"linear"}


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_fused_model_is_measured_as_it_was_fused(wrapped):
    model = fusedact.fuse(nn.Sequential(mlp(), mlp()[:2].insert(0, nn.Linear(4, 8))).eval(), exclude=["0"], freeze=True)
    with fusedact.record() as calls, pytest.raises(RuntimeError, match="freeze=True"):
        compare(nn.Sequential(model).eval() if wrapped else model, lambda model: model(X).sum())
    assert [call.op for call in calls] == ["linear"]


def test_a_step_that_does_not_repeat_itself_is_named_as_the_cause():
    batches = (X + offset for offset in itertools.count())
    with pytest.warns(UserWarning, match="Two eager runs of the step differ") as caught:
        compare(mlp(), lambda model: model(next(batches)))
    assert [each.filename for each in caught] == [__file__]


def test_a_model_that_was_made_in_inference_mode():
    with torch.inference_mode():
        model = mlp().eval()
    assert compare(model, torch.inference_mode()(lambda model: model(X))).difference < 1e-5


def test_the_last_piece_of_a_large_tensor_counts(monkeypatch):
    monkeypatch.setattr(contest, "PIECE", 100)
    last = torch.arange(512).view(64, 8) == 511
    assert compare(mlp(), lambda model: last * float(is_fused(model))).difference == 1


@pytest.mark.parametrize(
    "wrap",
    [
        lambda y, loss: loss,
        lambda y, loss: loss.view(1),
        lambda y, loss: (y, loss),
        lambda y, loss: {"steps": torch.tensor(3.0), "inner": [None, loss]},
        lambda y, loss: dataclasses.make_dataclass("Output", ["y", "loss"])(y, loss),
    ],
)
def test_a_scalar_that_needs_a_gradient_brings_backward_with_the_same_dropout(wrap):
    model, backwards, forwards = mlp(), [], []
    model[2].bias.register_hook(backwards.append)

    def step(model):
        forwards.append(y := model(X))
        return wrap(y, y.square().mean())

    result = compare(model, step)
    assert len(backwards) == len(forwards)
    assert result.gradient_difference < 1e-5 and result.difference < 1e-5


@pytest.mark.parametrize("step", [lambda model: model(X), lambda model: model(X).sum().detach()])
def test_anything_else_is_inference(step, capsys):
    assert compare(mlp(), step).gradient_difference is None
    assert "gradients" not in capsys.readouterr().out


def test_a_step_may_run_its_own_backward():
    def step(model):
        (loss := model(X).sum()).backward()
        return loss

    assert compare(mlp(), step).gradient_difference < 1e-4


def test_differences_in_outputs_and_gradients_are_each_found():
    def wrong_output(model):
        return model(X).sum() * 0 + 0.25 * is_fused(model)

    def wrong_gradient(model):
        bias = model[2].bias.sum()
        return model(X).sum() * 0 + 0.5 * is_fused(model) * (bias - bias.detach())

    result = compare(mlp(), wrong_output)
    assert (result.output_difference, result.gradient_difference, result.difference) == (0.25, 0, 0.25)
    result = compare(mlp(), wrong_gradient)
    assert (result.output_difference, result.gradient_difference, result.difference) == (0, 0.5, 0.5)


def test_nan_on_one_side_and_a_missing_gradient_are_infinitely_far():
    assert compare(mlp(), lambda model: model(X) * (math.nan if is_fused(model) else 1)).difference == math.inf
    assert compare(mlp(), lambda model: model(X) * math.nan).difference == 0
    result = compare(mlp(), lambda model: model(X).sum().detach() if is_fused(model) else model(X).sum())
    assert result.gradient_difference == math.inf


def test_an_output_that_one_side_leaves_out_does_not_shift_the_others():
    def step(model):
        y = model(X)
        return {"logits": None if is_fused(model) else y, "loss": y.mean()}

    assert compare(mlp(), step).difference < 1e-5


def test_peak_memory_is_each_sides_own():
    def step(model):
        torch.empty(2**22 if is_fused(model) else 2**23, dtype=torch.uint8)
        return model(X)

    result = compare(mlp(), step)
    assert (result.eager.peak_bytes, result.fused.peak_bytes) == (2**23, 2**22)


@pytest.mark.parametrize(
    ("fused_times", "verdict"),
    [
        ([0.5], "faster"),
        ([2.0], "slower"),
        ([0.996], "level"),
        ([0.6, 0.9, 1.3], "level"),
        ([0.49, 0.5, 0.51], "faster"),
    ],
)
def test_a_difference_within_the_noise_is_called_level(monkeypatch, capsys, fused_times, verdict):
    model, times = mlp(), iter(fused_times * 10)
    monkeypatch.setattr(timing, "wall_time", lambda *_: next(times) if is_fused(model) else 1.0)
    result = compare(model, lambda model: model(X))
    assert result.verdict == verdict and f"{verdict}: " in capsys.readouterr().out
    assert min(fused_times) * 0.999 <= 1 / result.speedup <= max(fused_times) * 1.001


def test_the_table(capsys):
    contest.rich.print(fusedact.Comparison(Cost(0.3, 2**22), Cost(0.2, 3 * 2**20), 0.02, 1e-6, 2e-7, 1.5))
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line.strip(" ─")] == [
        "eager fused",
        "time 300.00 ms 200.00 ms faster: 1.50x, with 2% noise",
        "peak memory 4.0 MiB 3.0 MiB 25% less",
        "outputs 1.0e-06 largest difference",
        "gradients 2.0e-07 largest difference",
        "first call 1.50 s with fuse itself",
    ]


def test_a_frozen_model_is_not_prepared_again_inside_a_timed_call(monkeypatch):
    """That would happen if eager's turn, on the same weights, looked like a change to them."""
    from fusedact.rewrite.freeze.watch import Watch

    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU()).eval()
    x, watches, within_timing, watch = torch.ones(4, 16, 32, 32), [], [], Watch.of

    def timed(step, *_):
        before = len(watches)
        step()
        within_timing.extend(watches[before:])
        return 1.0

    monkeypatch.setattr(Watch, "of", lambda tensors: watches.append(tensors) or watch(tensors))
    monkeypatch.setattr(timing, "wall_time", timed)
    assert compare(model, torch.no_grad()(lambda model: model(x)), freeze=True).difference < 1e-4
    assert watches and not within_timing


@pytest.mark.parametrize(
    ("model", "step", "options", "error", "message"),
    [
        (torch.relu, len, {}, TypeError, "must be a torch.nn.Module"),
        (mlp(), X, {}, TypeError, "step must be a function"),
        (mlp(), nn.MSELoss(), {}, TypeError, "step must be a function"),
        (mlp(), len, {"seconds": -1}, ValueError, "seconds must be"),
        (mlp(), len, {"seconds": math.nan}, ValueError, "seconds must be"),
        (mlp(), len, {"frozen": True}, TypeError, "frozen"),
        (mlp(), len, {"freeze": True}, ValueError, r"Call model.eval\(\) first"),
        (mlp(), lambda model: model(X).sum().item(), {}, ValueError, "step must return"),
        (nn.LazyLinear(4), len, {}, ValueError, "Run the model once first"),
    ],
)
def test_bad_arguments(model, step, options, error, message):
    with pytest.raises(error, match=message):
        fusedact.compare(model, step, **options)
