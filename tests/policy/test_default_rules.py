"""Each default rule cites committed rows of the benchmark. The rule must decide those rows, and win them."""

import csv
import statistics

import pytest
import torch

import fusedact
from benchmarks.cases import GROUPS
from benchmarks.records import RESULTS, Record
from fusedact.backends.candidate import Name
from fusedact.backends.vendor import onednn
from fusedact.bench.harness import MODES
from fusedact.policy import defaults, ranking, vector_rules
from fusedact.policy.defaults import EVIDENCE, KERNEL_RULES, ROUTE_RULES
from fusedact.policy.device import describe
from fusedact.policy.gpu_rules import HOPPER_RULES

needs_onednn = pytest.mark.skipif(
    not (onednn.available(torch.float32) and onednn.has_post_ops()), reason="this build has no oneDNN with post-ops"
)


def label(evidence):
    return f"{evidence.file}: {evidence.rows[0]}, {MODES[evidence.training]}"


def figures(evidence, name):
    """Each contender's figure in the row of this name."""
    path, wanted = RESULTS / evidence.file, (name, MODES[evidence.training])
    if path.suffix == ".csv":
        (row,) = [row for row in csv.DictReader(path.read_text().splitlines()) if (row["name"], row["mode"]) == wanted]
        return row
    rows = [row for row in Record.load(path).rows if getattr(torch, row["dtype"]) == evidence.dtype]
    (row,) = [row for row in rows if (row["name"], row["mode"]) == wanted]
    return {contender: measures[evidence.measure] for contender, measures in row["contenders"].items()}


def cited_problems(evidence):
    gpu = evidence.file == defaults.H200
    cases = {case.name: case for group in GROUPS.values() for case in group(gpu)}
    for case in map(cases.get, evidence.rows):
        tensors = {name: torch.empty(shape, dtype=evidence.dtype, device="meta") for name, shape in case.shapes.items()}
        for name, tensor in tensors.items():
            tensor = (
                tensor.to(memory_format=torch.channels_last) if case.channels_last and tensor.dim() == 4 else tensor
            )
            tensors[name] = tensor.requires_grad_(evidence.training)
        with fusedact.record() as calls, fusedact.testing.compiled_for("sm_90"), fusedact.options(route="unfused"):
            case.fused(**tensors)
        yield calls[0].problem._replace(device=torch.device("meta" if gpu else "cpu"))


@pytest.mark.parametrize("evidence", EVIDENCE, ids=label)
def test_the_cited_rows_show_a_gain(evidence):
    rows = [figures(evidence, name) for name in evidence.rows]
    assert statistics.geometric_mean(float(row[evidence.rival]) / float(row[evidence.winner]) for row in rows) > 1


@needs_onednn
@pytest.mark.parametrize("rule", KERNEL_RULES, ids=lambda rule: label(rule.evidence))
def test_a_kernel_rule_decides_the_rows_that_it_cites(rule, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(ranking, "this_processor", lambda: rule.processor)
    monkeypatch.setattr(onednn, "available", lambda dtype: True)
    for problem in cited_problems(rule.evidence):
        tuned = Name("library")
        forward = next(ranking.forwards(problem, "library", None, tuned))
        backward = next(ranking.backwards(problem, forward.name, None, tuned, forced=False))
        of_forward = ranking.deciding_rule(forward.product, forward.name.kernel)
        of_gradients = ranking.deciding_rule(backward.product, backward.name.gradient_kernel, gradients=True)
        assert (of_forward is rule, of_gradients is rule) == (rule.forward, rule.gradients)


@pytest.mark.usefixtures("llvmlite")
@pytest.mark.parametrize(
    "rule", [*vector_rules.KERNEL_RULES, *vector_rules.ROUTE_RULES], ids=lambda x: label(x.evidence)
)
def test_a_rule_for_the_vector_kernels_decides_the_rows_that_it_cites(rule, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)  # as when they were measured
    pytest.importorskip("triton")
    if not vector_rules.are_default():
        pytest.skip("the vector kernels are not the default on this platform")
    for problem in cited_problems(rule.evidence):
        forward = next(ranking.forwards(problem, "library", None, Name("library"))).name
        assert forward.passes == "vector"
        if rule in vector_rules.ROUTE_RULES:
            assert ranking.default_route(problem, None) == ("library", rule.reason)
        else:
            backward = next(ranking.backwards(problem, forward, None, Name("library"), forced=False)).name
            assert (forward.kernel if rule.forward else backward.gradient_kernel) == "vector"
            assert (backward.gradient_kernel == "vector") == rule.gradients


@pytest.mark.parametrize("rule", HOPPER_RULES, ids=lambda rule: rule.reason)
def test_a_rule_for_hopper_decides_the_rows_that_it_cites(rule):
    pytest.importorskip("triton")
    with fusedact.testing.compiled_for("sm_90"):
        hopper = describe(torch.device("meta"))
    for problem in cited_problems(rule.evidence):
        problem = problem._replace(activation=fusedact.activation("silu"))  # cuDNN has relu as an epilogue
        assert ranking.default_route(problem, hopper) == ("triton", rule.reason)


@pytest.mark.parametrize("rule", ROUTE_RULES, ids=lambda rule: rule.reason)
def test_a_route_rule_decides_the_rows_that_it_cites(rule, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(ranking, "this_processor", lambda: None)
    for problem in cited_problems(rule.evidence):
        assert ranking.default_route(problem, None) == ("library", rule.reason)
