"""Imports run one way. Those within functions and under TYPE_CHECKING count too."""

import ast
import graphlib

import pytest

from tests.support.harness import ROOT


def _modules():
    paths = (ROOT / "fusedact").rglob("*.py")
    return {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in paths}


MODULES = _modules()


def imported_by(module):
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            found.update(name if name in MODULES else node.module for name in names)
    return found & MODULES.keys()


@pytest.fixture(scope="module")
def imports():
    return {module: imported_by(module) for module in MODULES}


def assert_no_circle(imports, group):
    graph = {}
    for module, others in imports.items():
        graph.setdefault(group(module), set()).update({*map(group, others)} - {group(module)})
    assert any(graph.values())
    graphlib.TopologicalSorter(graph).prepare()  # its error lists the circle


def test_no_circle_of_modules(imports):
    assert_no_circle(imports, lambda module: module)


@pytest.mark.parametrize("depth", [2, 3])
def test_no_circle_of_packages(imports, depth):
    assert_no_circle(imports, lambda module: ".".join(module.split(".")[:depth]))


def test_the_tracer_needs_nothing_of_ours_but_compat(imports):
    tracer = {module for module in imports if module.startswith("fusedact.rewrite.capture")}
    assert {other for module in tracer for other in imports[module]} - tracer == {"fusedact.compat"}
