import contextlib

import pytest
import torch

import fusedact
from fusedact.policy import frozen, ranking


@pytest.fixture
def x():
    return torch.randn(5, 8)


@pytest.fixture(autouse=True)
def route(request, monkeypatch):
    """The route of the test's fused ops: "library", unless the test is marked with `on_routes`.

    Under "auto", layers as small as these tests' run as plain PyTorch, and a test would compare PyTorch with itself.
    A forced route either runs or raises.
    """
    name = getattr(request, "param", "library")
    with contextlib.ExitStack() as stack:
        if name == "triton":
            pytest.importorskip("triton")
            stack.enter_context(fusedact.testing.interpreted())
        stack.enter_context(fusedact.options(route=name))
        stack.callback(monkeypatch.undo)  # or a patch of the route would later put this one back
        yield name


@pytest.fixture
def processor(request, monkeypatch):
    """The kind of CPU whose default rules apply. By default it is one with no rules of its own."""
    kind = getattr(request, "param", None)
    monkeypatch.setattr(ranking, "this_processor", lambda: kind)
    monkeypatch.setattr(frozen, "this_processor", lambda: kind)
