import itertools
import subprocess
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import fusedact
from benchmarks import suite, turns
from benchmarks.job import Job
from benchmarks.schedule import Scheduler
from benchmarks.turns import Turn
from fusedact.triton_kernels.norm.fold import plan_fold
from tests.benchmarks import planted

CPU = torch.device("cpu")
_, HOST, SHARED, EXCLUSIVE, QUIET = Turn


def test_a_worker_leaves_the_device_while_triton_compiles(monkeypatch):
    jit = pytest.importorskip("triton.runtime.jit").JITFunction
    events, do_compile = [], jit._do_compile

    def compile_and_note(*arguments):
        events.append("compile")
        return do_compile(*arguments)

    monkeypatch.setattr(jit, "_do_compile", compile_and_note)
    monkeypatch.setattr(turns, "take", events.append)
    monkeypatch.setattr(turns._State, "turn", SHARED)
    monkeypatch.setattr("fusedact.triton_kernels.norm.fold.BLOCK", 32)  # so that no other test has compiled it
    turns.leave_the_device_while_triton_compiles()
    x = torch.empty(64, device="meta")
    with fusedact.testing.compiled_for("sm_90") as launches:
        for _ in range(2):
            plan_fold(64, 0.1)(x.device, *[x] * 7)
    assert events == [HOST, "compile", SHARED] and len(launches) == 2


def holding(name, *periods, **settings):
    return Job("step", name, partial(planted.hold, *periods), **settings)


def run(jobs, workers, **options):
    return {outcome.name: outcome for outcome in Scheduler(jobs, CPU, workers, **options).run()}


def overlap(a, b):
    (_, a_start, a_end), (_, b_start, b_end) = a, b
    return a_start < b_end and b_start < a_end


@pytest.mark.slow
def test_timing_has_the_device_to_itself_and_starts_while_others_compile():
    row = (SHARED, 0.1), (HOST, 0.1), (SHARED, 0.1), (EXCLUSIVE, 0.2)
    jobs = [holding("compiling", (HOST, 6), (EXCLUSIVE, 0.1)), *(holding(f"row {i}", *row) for i in range(4))]
    outcomes = run([*jobs, holding("host", (QUIET, 0.3))], workers=3)
    spans = [span for outcome in outcomes.values() for span in outcome.facts["spans"]]
    together = {(a[0], b[0]) for a, b in itertools.permutations(spans, 2) if overlap(a, b)}
    assert {other for turn, other in together if turn == "EXCLUSIVE"} == {"HOST"}
    assert not any("QUIET" in pair for pair in together)
    assert len({outcome.facts["pid"] for outcome in outcomes.values()}) == 3


@pytest.mark.slow
def test_waiting_for_a_turn_is_not_a_hang():
    jobs = [holding(name, (EXCLUSIVE, 2.5), limit=4, turn_limit=4) for name in "abc"]
    assert {outcome.status for outcome in run(jobs, workers=3).values()} == {"passed"}


@pytest.mark.slow
def test_large_jobs_run_apart_and_late_ones_wait():
    jobs = [holding(name, (HOST, 1.5), large=True) for name in ("large", "also large")]
    outcomes = run([*jobs, holding("late", (HOST, 0), late=True, process=None)], workers=3)
    first, second, late = (outcomes[name].facts["spans"][0] for name in ("large", "also large", "late"))
    assert first[2] <= second[1] and second[2] <= late[1]
    assert outcomes["late"].facts["pid"] != outcomes["large"].facts["pid"]


@pytest.mark.slow
def test_jobs_run_together_only_if_they_fit_in_the_gpus_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=80 * 2**30))
    sizes = {"small": 10, "medium": 50, "too much for both": 20, "more than there is": 100}
    jobs = [holding(name, (HOST, 3), memory=size * 2**30) for name, size in sizes.items()]
    spans = {outcome.name: outcome.facts["spans"][0] for outcome in Scheduler(jobs, torch.device("cuda", 0), 4).run()}
    assert overlap(spans["small"], spans["medium"])
    assert spans["too much for both"][1] >= min(spans["small"][2], spans["medium"][2])
    assert spans["more than there is"][1] >= spans["too much for both"][2]


@pytest.mark.slow
def test_an_error_replaces_the_worker():
    jobs = [holding("before"), Job("step", "error", planted.raise_an_error), holding("after"), holding("last")]
    outcomes = run(jobs, workers=1)
    assert outcomes["before"].facts["pid"] != outcomes["after"].facts["pid"] == outcomes["last"].facts["pid"]


@pytest.mark.slow
def test_the_deadline_ends_a_job_and_its_children(tmp_path):
    run([holding("warms the fork server")], workers=1)
    jobs = [Job("step", "endless", partial(planted.hang_in_a_child, tmp_path / "pid")), holding("never")]
    scheduler, deadline = Scheduler(jobs, CPU, 1), time.monotonic() + 8
    assert list(scheduler.run(deadline)) == []
    assert time.monotonic() < deadline + 2
    assert ([each.job for each in scheduler.busy], scheduler.unfinished) == (jobs[:1], jobs)
    state = subprocess.run(["ps", "-o", "stat=", "-p", (tmp_path / "pid").read_text()], capture_output=True).stdout
    assert state.strip()[:1] in (b"", b"Z")


@pytest.mark.slow
def test_each_test_of_a_file_gets_a_row(tmp_path):
    path = tmp_path / "test_planted.py"
    path.write_text(
        "import os, pytest\n"
        "def test_crash(): os.abort()\n"
        "def test_wrong(): assert 1 == 2\n"
        "def test_unwanted(): pass\n"
        "def test_skip(): pytest.skip('no such device')\n"
        "@pytest.mark.parametrize('name', ['a, b::c'])\n"
        "def test_right(name, pytestconfig): assert not pytestconfig.pluginmanager.list_plugin_distinfo()\n"
    )
    outcomes = run([suite.listing_job("step", path, 1)], workers=1, wanted=lambda job: "unwanted" not in job.name)
    rows = {name.partition("::")[2]: (outcome.status, outcome.cause) for name, outcome in outcomes.items()}
    assert rows.pop("") == rows.pop("test_right[a, b::c]") == ("passed", "")
    assert rows.pop("test_skip") == ("skipped", "no such device")
    assert rows.pop("test_crash")[0] == "crash"
    status, cause = rows.pop("test_wrong")
    assert status == "error" and cause.endswith("test_wrong: assert 1 == 2") and not rows
