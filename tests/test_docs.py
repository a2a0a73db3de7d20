"""The manual's examples run, and its generated parts are current."""

import doctest
import inspect
import re
import runpy

import pytest
import torch

import fusedact
from fusedact.activations import TABLE
from tests.support.harness import ROOT

README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def runnable():
    for page in [page for page in PAGES if examples(page) and page != README]:
        is_slow = re.search(r"torch\.compile\(|import peft", "".join(examples(page)))
        yield pytest.param(page, id=page.name, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize("page", list(runnable()))
def test_examples(page, tmp_path, monkeypatch):
    code = "\n".join(examples(page))
    for package in {"triton", "torchvision", "transformers", "peft", "onnx"} & set(re.findall(r"\w+", code)):
        pytest.importorskip(package)
    script, names = tmp_path / "example.py", set(TABLE)
    script.write_text(code)  # Triton reads a kernel's source from its file
    monkeypatch.chdir(tmp_path)
    try:
        assert "fusedact" in runpy.run_path(str(script))
    finally:
        for name in TABLE.keys() - names:
            del TABLE[name]


@pytest.mark.slow
def test_the_readme_shows_what_its_example_prints(capsys):
    def labels(table):
        return re.findall(r"^ +([a-z]+(?: [a-z]+)?)  ", table, re.MULTILINE)

    pytest.importorskip("peft")
    (example,) = examples(README)
    exec(example.replace("(1, 256)", "(1, 16)"), {})  # fewer tokens, since no figure is compared
    (shown,) = re.findall(r"prints:\n\n```\n(.*?)^```", README.read_text(), re.DOTALL | re.MULTILINE)
    assert labels(capsys.readouterr().out) == labels(shown) != []


def public_objects():
    for module in (fusedact, fusedact.autograd, fusedact.nn, fusedact.testing):
        for name in module.__all__:
            if callable(public := getattr(module, name)):
                yield pytest.param(public, id=f"{module.__name__}.{name}")


@pytest.mark.parametrize("public", list(public_objects()))
def test_each_public_docstring_has_an_example_that_runs(public):
    docstring, names = inspect.getdoc(public), set(TABLE)
    if "fusedact.testing" in docstring:
        pytest.importorskip("triton")
    test = doctest.DocTestParser().get_doctest(docstring, {"torch": torch, "fusedact": fusedact}, "example", None, 0)
    try:
        results = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(test)
    finally:
        for name in TABLE.keys() - names:
            del TABLE[name]
    assert results.attempted and not results.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings]


def test_the_table_of_activations_is_current():
    assert (
        runpy.run_path(str(ROOT / "docs" / "activation_table.py"))["table"]()
        in (ROOT / "docs" / "activations.md").read_text()
    )


@pytest.mark.slow
def test_the_pretrained_resnet_example(launches, capsys):
    pytest.importorskip("timm")
    runpy.run_path(str(ROOT / "examples" / "resnet18_block.py"), run_name="__main__")
    assert "matches PyTorch" in capsys.readouterr().out and launches[0] == "convolution_kernel"
