"""The acceptance run and the benchmark, without a GPU, with faults planted among their real rows."""

import json
import pickle
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks import __main__ as benchmark
from benchmarks import acceptance, kernel_cases, peers, report, steps, suite
from benchmarks.folder import Folder, Header
from benchmarks.job import Job, Outcome
from benchmarks.jobs import Setting, layer_job
from fusedact.bench.case import linear
from tests.benchmarks import planted


@pytest.fixture(autouse=True)
def _without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def faults(setting):
    right = next(case for case in kernel_cases.cases(full=False) if case.name == "pointer matmul")
    wrong = replace(right, name="wrong kernel", layer=planted.Doubled(**vars(right.layer)))
    yield Job("faults", "crash", planted.crash)
    yield Job("faults", "hang", planted.hang, limit=1)
    yield Job("faults", "hang on the device", planted.hang, turn_limit=1)
    yield Job("faults", "memory", planted.run_out_of_memory)
    yield kernel_cases.job("faults", wrong, setting.device)
    route = {"fusedact, library": planted.returns_its_input}
    yield layer_job("faults", "layers", linear("wrong route", 16, 16, 16, "relu"), False, route, setting)


@pytest.mark.slow
def test_a_crash_a_hang_and_a_wrong_result_cost_only_their_own_rows(tmp_path, capsys):
    pytest.importorskip("triton")
    table = {"faults": faults} | {name: steps.STEPS[name] for name in ("kernels", "layers", "sanitizer")}
    only = "crash|hang|memory|wrong|TMA linear|split K|folding|ceilings|Tiny 2x16.*forward$|sanitizer"
    arguments = ["--output", str(tmp_path), "--workers", "2", "--seconds", "0", "--only", only]
    assert acceptance.main(arguments, table) == 1

    folder = Folder(tmp_path)
    outcomes = {name: outcome for (_, name), outcome in folder.outcomes().items()}
    assert {name: outcome.status for name, outcome in outcomes.items()} == {
        "crash": "crash",
        "hang": "hang",
        "hang on the device": "hang",
        "memory": "out of memory",
        "wrong kernel": "mismatch",
        "wrong route 16x16 to 16, relu, forward": "mismatch",
        "TMA linear": "passed",
        "TMA linear, inference": "passed",
        "pointer matmul, split K": "passed",
        "BatchNorm folding": "passed",
        "ceilings": "passed",
        "Tiny 2x16 to 16, relu, forward": "passed",
        "compute-sanitizer": "skipped",
    }
    assert "signal 11" in outcomes["crash"].cause and "in hang" in folder.log.read_text()
    assert set(outcomes["TMA linear"].facts["kernels"]) == {"matmul_tma", "pointwise_kernel", "total_kernel"}
    assert "fusedact, triton" in outcomes["Tiny 2x16 to 16, relu, forward"].facts["row"]["contenders"]
    assert "| faults | 0 | 6 | 0 | 0 |" in capsys.readouterr().out
    assert len(list(tmp_path.iterdir())) == 3
    with pytest.raises(ValueError, match="rehearsal"):
        report.import_run(folder, tmp_path / "results")


@pytest.mark.slow
def test_a_second_call_carries_on(tmp_path, monkeypatch, capsys):
    jobs = [Job("step", name, planted.hold) for name in ("first", "second")]
    jobs.append(Job("step", "flaky", partial(planted.fail_until, tmp_path / "repaired")))

    def call(*arguments):
        status = acceptance.main(["--output", str(tmp_path), *arguments], {"step": lambda setting: jobs})
        return status, [line.split(": ")[1] for line in capsys.readouterr().out.splitlines() if " s  step: " in line]

    assert call("--minutes", "0.001") == (0, [])
    assert call("--only", "first") == (0, ["first"])
    with (tmp_path / "rows.jsonl").open("a") as rows:
        rows.write('{"step": "step", "name": "sec')
    assert call("--workers", "1") == (1, ["second", "flaky"])
    assert call() == (1, [])
    assert call("--retry") == (1, ["flaky"])
    (tmp_path / "repaired").touch()
    monkeypatch.setattr("benchmarks.sources.package_digest", lambda: "edited")
    assert call() == (0, ["flaky"])


@pytest.mark.slow
def test_the_benchmark_records_a_row_and_a_peer_that_raise(tmp_path, monkeypatch):
    layers = [planted.Doubled(**vars(linear("Wrong", 8, 8, 8, "relu"))), linear("Right", 8, 8, 8, "relu")]
    monkeypatch.setitem(benchmark.GROUPS, "layers", lambda gpu: layers)
    monkeypatch.setattr(peers, "available", lambda gpu: {"broken": planted.raise_an_error})
    path = tmp_path / "results.json"
    arguments = ["--groups", "layers", "--workers", "2", "--seconds", "0", "--routes", "--output", str(path)]
    assert benchmark.main(arguments) == 1
    results = json.loads(path.read_text())
    assert [(row["name"], list(row["failures"])) for row in results["rows"]] == [("Right 8x8 to 8", ["broken"])] * 2
    assert [(check["name"][:5], check["status"]) for check in results["checks"]] == [("Wrong", "mismatch")] * 2
    assert set(results["ceilings"]["float32"]) == {"flops", "bytes"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "("], "not a regular expression"),
        (["--steps", "kernels", "--only", "no such row"], "matches no row"),
        (["--minutes", "0"], "--minutes above 0"),
        (["--steps", "kernel"], "invalid choice"),
        (["--steps", "kernels"], "cannot carry on"),
        (["--steps", "kernels", "--dtype", "fp16"], "dtype='float16') cannot carry on"),
    ],
)
def test_bad_arguments(tmp_path, capsys, arguments, message):
    Folder(tmp_path).open(Header({"device": "Another GPU"}, "sm_80", "bfloat16"))
    with pytest.raises(SystemExit, match="2"):
        acceptance.main(["--output", str(tmp_path), *arguments])
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_pattern_that_matches_no_test_is_an_error_too(tmp_path, capsys):
    (tmp_path / "test_planted.py").write_text("def test_right(): pass\n")
    table = {"step": lambda setting: [suite.listing_job("step", tmp_path / "test_planted.py", 1)]}
    with pytest.raises(SystemExit, match="2"):
        acceptance.main(["--output", str(tmp_path / "run"), "--only", "test_rihgt"], table)
    assert "matches no row" in capsys.readouterr().err


def test_ctrl_c_ends_the_benchmark_with_one_line(tmp_path, monkeypatch, capsys):
    def interrupted(scheduler, deadline):
        yield Outcome("step", "finished", "passed", "", 0.0, {})
        raise KeyboardInterrupt

    monkeypatch.setattr(benchmark.Scheduler, "run", interrupted)
    path = tmp_path / "results.json"
    assert benchmark.main(["--groups", "calls", "--dtype", "bf16", "--output", str(path)]) == 130
    assert "Interrupted" in capsys.readouterr().out and "finished" in path.read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which cores a process may use")
@pytest.mark.parametrize(("cores", "workers"), [(1, 1), (8, 6), (64, 14)])
def test_the_workers_fit_the_cores_that_this_process_may_use(cores, workers, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 192)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(cores)))
    assert acceptance._default_workers(torch.device("cpu")) == workers


def test_a_gpus_plan_is_in_order_of_value_and_names_each_row_once(monkeypatch):
    monkeypatch.setattr("benchmarks.records.architecture", lambda device: "sm_90")
    monkeypatch.setattr("benchmarks.sanitizer.find", lambda: "compute-sanitizer")
    setting = Setting(torch.device("cuda", 0), torch.bfloat16, 0.04)
    jobs = [job for step in steps.STEPS.values() for job in step(setting)]
    assert len({job.key for job in pickle.loads(pickle.dumps(jobs))}) == len(jobs)
    assert list(dict.fromkeys(job.step for job in jobs)) == list(steps.STEPS)
    names = [job.name for job in jobs if job.step == "layers"]
    words = ["ceilings", "BERT 16384", "Llama 8192", "NHWC", "Tiny", "224x224, NCHW"]
    firsts = [next(place for place, name in enumerate(names) if word in name) for word in words]
    assert firsts == sorted(firsts)
    assert [job.large for job in jobs if job.step == "models"] == [True] * 7 + [False] * 9
