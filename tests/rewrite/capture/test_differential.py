"""Generated modules behave alike in eager mode, fused and frozen: results, gradients, side effects and errors.

FUSEDACT_TEST_MODULES sets how many modules the slow test tries.
"""

import os

import pytest
import torch
from torch.testing import assert_close

import fusedact
from tests.rewrite.compare import ops_of, trained
from tests.rewrite.programs import compiled, program

pytestmark = pytest.mark.filterwarnings("ignore:fuse found nothing", "ignore:.*(no longer fused|runs unfused)")

MODES = ("training", "eval", "frozen")
SAMPLE = 36


def described(value, tensors, seen):
    """The value's structure, in which an object that occurs twice shows as such. Its tensors go into `tensors`."""
    if not isinstance(value, (torch.Tensor, list, tuple, dict)):
        return value
    if id(value) in seen and not isinstance(value, tuple):
        return f"the same as object {list(seen).index(id(value))}"
    seen[id(value)] = value
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return value.dtype, value.shape
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return type(value).__name__, [(key, described(item, tensors, seen)) for key, item in items]


def gradients(outputs, sources):
    outputs = [y for y in outputs if y.requires_grad]
    loss = sum((y * torch.randn(y.shape)).sum() for y in outputs)
    try:
        return torch.autograd.grad(loss, sources, retain_graph=True, materialize_grads=True) if outputs else ()
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        return None


def history(seed, mode, fuse):
    """For each call, all that a user could observe of it."""
    source, calls = program(seed)
    world = {"__name__": __name__}
    exec(compiled(source), world)
    torch.default_generator.manual_seed(seed)
    model = world["model"] = trained(world["Model"]()).train(mode == "training")
    if fuse:
        fusedact.fuse(model, freeze=mode == "frozen")
    for index, (change, rows, has_mask) in enumerate(calls):
        torch.default_generator.manual_seed(seed + index)
        exec(change, world)
        leaf = torch.randn(rows, 4, requires_grad=True)
        options = {"mask": torch.randn(4), "shift": index} if has_mask else {}
        with torch.set_grad_enabled(mode != "frozen"):
            x = leaf.clone()
            try:
                result = model(x, **options), torch.rand(1)
            except Exception as error:
                result = type(error), str(error)
        outputs, state, seen = [], [], {}
        attributes = {name: value for name, value in vars(model).items() if not name.startswith("_")}
        attributes |= {"schedule": model.schedule.value, "buffers": list(model.buffers())}
        attributes |= {"rate": model.head.rate, "skip": model.head.skip}
        shape = described((x, result), outputs, seen)
        shape = shape, described((attributes, world["STATE"], world["LOG"], vars(world["CONFIG"])), state, seen)
        values = [tensor.detach().clone() for tensor in (*outputs, *state)]
        torch.default_generator.manual_seed(0)
        # A BatchNorm that trains cancels the bias before it. That gradient is zero, and PyTorch's only rounding noise.
        parameters = [each for each in model.parameters() if not (model.training and each is model.block[0].bias)]
        yield shape, values, gradients(outputs, [leaf, *parameters])


def assert_near(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        scale = max([1.0, *wanted.abs().nan_to_num(0, 0).flatten().tolist()])
        assert_close(got, wanted, rtol=0, atol=2e-3 * scale, equal_nan=True)  # BatchNorm of two rows is ill-conditioned


def compare(seed, mode):
    """Return whether any fused op ran."""
    expected = list(history(seed, mode, fuse=False))
    with fusedact.record() as calls:
        actual = list(history(seed, mode, fuse=True))
    try:
        for (shape, values, grads), (wanted_shape, wanted_values, wanted_grads) in zip(actual, expected):
            assert shape == wanted_shape
            assert_near(values, wanted_values)
            if wanted_grads is not None:  # a fused op may need less of what the module overwrites
                assert grads is not None
                assert_near(grads, wanted_grads)
    except AssertionError as error:
        source, steps = program(seed)
        raise AssertionError(f"seed {seed}, {mode}: {steps}\n{source[source.rindex('def forward') :]}") from error
    return bool(ops_of(calls))


@pytest.mark.parametrize("mode", MODES)
def test_a_sample(mode):
    seeds = range(MODES.index(mode), SAMPLE, len(MODES))
    assert sum(compare(seed, mode) for seed in seeds) > len(seeds) / 2


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_many(mode):
    seeds = range(SAMPLE + MODES.index(mode), SAMPLE + int(os.environ.get("FUSEDACT_TEST_MODULES", 120)), len(MODES))
    assert sum(compare(seed, mode) for seed in seeds) > len(seeds) / 2
