"""The acceptance run and the benchmark, without a GPU, with faults planted among their real rows."""

import os
import pickle
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks import cases, kernel_cases, layers, peers, records, report, runner, steps, suite
from benchmarks.job import Job, Outcome
from benchmarks.records import Record
from fusedact.bench.case import linear
from fusedact.policy.rule import Evidence
from tests.benchmarks import planted

CPU = torch.device("cpu")
BENCHMARK, ACCEPTANCE = (replace(each, device=CPU, dtype="float32") for each in (runner.BENCHMARK, runner.ACCEPTANCE))


@pytest.fixture(autouse=True)
def _without_searching_git(monkeypatch):
    monkeypatch.setattr("benchmarks.sources.commit_of", lambda digest: None)


def benchmark(*arguments):
    return runner.main(BENCHMARK, "", list(map(str, arguments)))


def acceptance(folder, *arguments):
    return runner.main(ACCEPTANCE, "", ["--output", str(folder), *arguments])


def faults(settings):
    right = next(case for case in kernel_cases.cases(full=False) if case.name == "pointer matmul")
    wrong = replace(right, name="wrong kernel", layer=planted.Doubled(**vars(right.layer)))
    yield Job("faults", "crash", planted.crash)
    yield Job("faults", "hang", planted.hang, limit=1)
    yield Job("faults", "hang on the device", planted.hang, turn_limit=1)
    yield Job("faults", "memory", planted.run_out_of_memory)
    yield Job("faults", "wrong package", planted.crash, needs=["no_such_package"])
    yield kernel_cases.job("faults", wrong, CPU)
    layer, route = linear("", 16, 16, 16, "relu"), {"fusedact, library": planted.returns_its_input}
    run = partial(layers._time, layer, False, route, layers.Turn.EXCLUSIVE, settings)
    yield Job("faults", "wrong route", run, facts={"group": "layers"})


@pytest.mark.slow
def test_a_crash_a_hang_and_a_wrong_result_cost_only_their_own_rows(tmp_path, monkeypatch, capsys):
    pytest.importorskip("triton")
    monkeypatch.setitem(steps.STEPS, "faults", faults)
    only = "crash|hang|memory|wrong|TMA linear$|folding|ceilings|Tiny 2x16.*forward$|sanitizer"
    chosen = ["--steps", "faults", "kernels", "layers", "sanitizer", "--only", only]
    assert acceptance(tmp_path, "--workers", "2", "--seconds", "0", *chosen) == 1

    outcomes = {outcome.name: outcome for outcome in Record.load(tmp_path / "results.json").outcomes}
    assert {name: outcome.status for name, outcome in outcomes.items()} == {
        "crash": "crash",
        "hang": "hang",
        "hang on the device": "hang",
        "memory": "out of memory",
        "wrong package": "skipped",
        "wrong kernel": "mismatch",
        "wrong route": "mismatch",
        "TMA linear": "passed",
        "BatchNorm folding": "passed",
        "ceilings": "passed",
        "Tiny 2x16 to 16, relu, forward": "passed",
        "compute-sanitizer": "skipped",
    }
    assert "signal 11" in outcomes["crash"].cause and "in hang" in (tmp_path / "log.txt").read_text()
    assert set(outcomes["TMA linear"].facts["kernels"]) == {"matmul_tma", "pointwise_kernel", "total_kernel"}
    assert "fusedact, triton" in outcomes["Tiny 2x16 to 16, relu, forward"].facts["contenders"]
    assert "| faults | 0 | 6 | 1 | 0 |" in capsys.readouterr().out
    with pytest.raises(ValueError, match="rehearsal"):
        report.import_run(tmp_path, tmp_path / "results")


@pytest.mark.slow
def test_a_second_call_carries_on(tmp_path, monkeypatch, capsys):
    jobs = [Job("step", name, planted.hold) for name in ("first", "second")]
    jobs.append(Job("step", "flaky", partial(planted.fail_until, tmp_path / "repaired")))
    monkeypatch.setattr(runner, "plan", lambda settings: jobs)

    def call(*arguments):
        status = acceptance(tmp_path, "--workers", "1", *arguments)
        return status, [line.split(": ")[1] for line in capsys.readouterr().out.splitlines() if " s  step: " in line]

    assert call("--minutes", "0.001") == (0, [])
    assert call("--only", "first") == (0, ["first"])
    assert call() == (1, ["second", "flaky"])
    assert call() == (1, [])
    assert call("--retry") == (1, ["flaky"])
    (tmp_path / "repaired").touch()
    monkeypatch.setattr("benchmarks.sources.package_digest", lambda: "edited")
    assert call() == (0, ["flaky"])
    monkeypatch.setattr(runner, "VERSIONS", "another torch")
    assert call("--only", "first") == (0, ["first"])


@pytest.mark.slow
def test_the_benchmark_records_a_row_and_a_peer_that_raise(tmp_path, monkeypatch):
    table = [planted.Doubled(**vars(linear("Wrong", 8, 8, 8, "relu"))), linear("Right", 8, 8, 8, "relu")]
    monkeypatch.setitem(cases.GROUPS, "layers", lambda gpu: table)
    monkeypatch.setattr(peers, "available", lambda gpu, compiling: {"broken": planted.raise_an_error})
    path = tmp_path / "mine.json"
    assert benchmark("--groups", "layers", "--only", "8x8", "--seconds", 0, "--routes", "--output", path) == 1
    record = Record.load(path)
    assert [(row["name"], list(row["failures"])) for row in record.rows] == [("Right 8x8 to 8", ["broken"])] * 2
    assert [outcome.status for outcome in record.outcomes if "Wrong" in outcome.name] == ["mismatch"] * 2


@pytest.mark.slow
def test_a_model_is_timed_in_three_processes_without_the_users_cache_folder(tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "platformdirs.py").touch()
    command = [sys.executable, "-m", "benchmarks.acceptance", "--output", tmp_path / "run", "--only", "GPT-2"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(tmp_path), "FUSEDACT_CACHE_DIR": ""}
    command += ["--steps", "models"]
    done = subprocess.run(command, env=environment, cwd=steps.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| GPT-2, 2x8 tokens | 3 |" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "("], "not a regular expression"),
        (["--steps", "kernels", "--only", "no such row"], "matches no row"),
        (["--minutes", "0"], "--minutes must be above 0"),
        (["--processes", "0"], "at least 1"),
        (["--steps", "kernel"], "invalid choice"),
        (["--steps", "kernels"], "on Another GPU, which this one cannot carry on"),
    ],
)
def test_bad_arguments(tmp_path, capsys, arguments, message):
    Record("Another GPU", "sm_80").save(tmp_path / "results.json")
    with pytest.raises(SystemExit, match="2"):
        acceptance(tmp_path, *arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("text", ["notes", "{}", "[1]"])
def test_a_file_that_holds_no_results_is_left_alone(tmp_path, capsys, text):
    (tmp_path / "notes").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        benchmark("--output", tmp_path / "notes")
    assert "is not a file of results" in capsys.readouterr().err and (tmp_path / "notes").read_text() == text


@pytest.mark.slow
def test_a_pattern_that_matches_no_test_is_an_error_too(tmp_path, monkeypatch, capsys):
    (tmp_path / "test_planted.py").write_text("def test_right(): pass\n")
    monkeypatch.setattr(runner, "plan", lambda settings: [suite.listing_job("step", tmp_path / "test_planted.py", 1)])
    with pytest.raises(SystemExit, match="2"):
        acceptance(tmp_path / "run", "--only", "test_rihgt")
    assert "matches no row" in capsys.readouterr().err


def test_rows_are_chosen_by_name_mode_and_process(capsys):
    only = "^ResNet-50, batch 8|^DLRM"
    assert benchmark("--list", "--only", only, "--modes", "forward+backward", "--processes", 2) == 0
    assert capsys.readouterr().out.splitlines() == [
        "models: ResNet-50, batch 8, forward+backward, process 1",
        "models: ResNet-50, batch 8, forward+backward, process 2",
        "layers: DLRM 1024x1024 to 1024, relu, forward+backward",
    ]


def test_ctrl_c_keeps_the_finished_rows_and_those_of_other_versions(tmp_path, monkeypatch):
    def interrupted(scheduler, deadline):
        yield Outcome("step", "finished", "passed", "", {})
        raise KeyboardInterrupt

    monkeypatch.setattr(runner.Scheduler, "run", interrupted)
    path, cited = tmp_path / "results.json", Outcome("step", "cited", "passed", "", {}, versions="an older torch")
    Record(runner.device_name(CPU), outcomes=[cited]).save(path)
    assert benchmark("--groups", "calls", "--dtype", "bf16", "--output", path) == 130
    assert [outcome.name for outcome in Record.load(path).outcomes] == ["cited", "finished"]


def test_the_benchmark_races_the_candidates_of_the_cited_rows(monkeypatch):
    file = Record(runner.device_name(CPU)).file_name
    monkeypatch.setattr(steps, "EVIDENCE", [Evidence(file, ("Tiny 2x16 to 16",), training=True)])
    _, job = steps.plan(replace(BENCHMARK, seconds=0, compile="none", cited=True, candidates=True))
    row = job.run().facts
    assert (row["name"], row["mode"], row["failures"]) == ("Tiny 2x16 to 16", "forward+backward", {})
    assert any(name.startswith("fusedact, library") for name in row["contenders"])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which cores a process may use")
@pytest.mark.parametrize(("cores", "workers"), [(1, 1), (8, 6), (64, 14)])
def test_the_workers_fit_the_cores_that_this_process_may_use(cores, workers, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 192)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(cores)))
    assert runner.default_workers(CPU) == workers


def test_a_gpus_plan_starts_with_a_model_and_names_each_row_once(monkeypatch):
    monkeypatch.setattr(records, "architecture", lambda device: "sm_90")
    monkeypatch.setattr(steps, "device_name", lambda device: "Some GPU")
    monkeypatch.setattr("benchmarks.sanitizer.find", lambda: "compute-sanitizer")
    jobs = steps.plan(replace(ACCEPTANCE, device=torch.device("cuda", 0), dtype="bfloat16"))
    assert len({(job.step, job.name) for job in pickle.loads(pickle.dumps(jobs))}) == len(jobs)
    order = ["check", "kernels", "models", "layers", "peers", "sanitizer", "suite"]
    assert jobs[0].step == "models" and list(dict.fromkeys(job.step for job in jobs[1:])) == order
    processes = [job.name[-1] for job in jobs if job.step == "models"]
    assert processes == sorted(processes) and set(processes) == {"1", "2", "3"}
    assert steps.GPU_TESTS.is_file()
