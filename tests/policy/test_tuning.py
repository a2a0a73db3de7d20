import json
import shutil
import statistics
import subprocess
import sys
import warnings

import pytest
import torch

import fusedact
from fusedact import tuning
from fusedact.policy import cache, timing
from fusedact.policy.options import STATE
from tests.support.harness import ROOT


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch):
    monkeypatch.setattr(tuning, "SECONDS", 0)
    cache.location().parent.mkdir()
    STATE.epoch += 1
    yield
    STATE.epoch += 1


def call(rows=5, grad=False):
    with fusedact.record() as calls:
        fusedact.linear(torch.ones(rows, 4), torch.ones(3, 4, requires_grad=grad), activation="relu")
    return calls[0]


def test_the_winner_is_stored_and_used_for_its_bucket(monkeypatch):
    def library_wins(steps, *_):
        return {winner: timing.Timing(*[1.0 if winner.route == "library" else 2.0] * 2) for winner in steps}

    monkeypatch.setattr(tuning, "race", library_wins)
    assert call().route == "unfused"
    fusedact.tune([call()])
    assert [call(rows).route for rows in (5, 8, 9)] == ["library", "library", "unfused"]
    assert "tuned" in call().reason and call(grad=True).route == "unfused"


def test_tuning_for_real_leaves_the_random_state_alone():
    image, filters = torch.ones(1, 2, 5, 5)[..., 1:], torch.ones(2, 1, 3, 3, requires_grad=True)
    with fusedact.record() as calls:
        call()
        call(6)
        fusedact.depthwise_conv2d(image, filters, activation="silu")
        fusedact.gated_mlp(torch.ones(2, 4), *[torch.ones(4, 4, requires_grad=True)] * 3)
        fusedact.linear(torch.ones(2, 2).double(), torch.ones(2, 2).double())
    state = torch.get_rng_state()
    with torch.inference_mode():
        fusedact.tune(calls)
    (entries,) = json.loads(cache.location().read_text())["machines"].values()
    assert len(entries) == 3 and torch.equal(state, torch.get_rng_state()) and filters.grad is None


def test_nothing_is_timed_or_written_unasked(monkeypatch):
    monkeypatch.setattr(timing, "wall_time", None)
    assert call(4096).route and not list(cache.location().parent.iterdir())


def test_format_1_still_opens(monkeypatch):
    shutil.copy(ROOT / "tests" / "tuning_format_1.json", cache.location())
    monkeypatch.setattr(cache, "machine_key", lambda device: "a machine")
    assert call().route == "library"
    pytest.importorskip("triton")
    x, weight = (torch.empty(shape, device="meta", dtype=torch.bfloat16) for shape in [(4000, 768), (3072, 768)])
    with fusedact.testing.compiled_for("sm_90"), fusedact.record() as calls:
        fusedact.linear(x, weight, activation="gelu")
    assert "tiles of 64x128" in calls[0].reason


def test_format_2_still_opens(monkeypatch):
    shutil.copy(ROOT / "tests" / "tuning_format_2.json", cache.location())
    monkeypatch.setattr(cache, "machine_key", lambda device: "a machine")
    with fusedact.record() as calls:
        first = torch.ones(6, 4, requires_grad=True)
        fusedact.mlp(torch.ones(5, 4), first, None, torch.ones(4, 6), None, activation="gelu")
    assert cache.lookup(calls[0].problem) == cache.Name("library", "as_convolution", None, "pytorch", "onednn")
    assert calls[0].route == "library"
    pytest.importorskip("triton")
    x, weight = (torch.empty(shape, device="meta", dtype=torch.bfloat16) for shape in [(4000, 768), (3072, 768)])
    with fusedact.testing.compiled_for("sm_90"), fusedact.record() as calls:
        fusedact.linear(x, weight, activation="gelu")
    assert calls[0].route == "triton" and "pointer kernel" in calls[0].reason and "tiles of 64x128" in calls[0].reason


def test_another_machines_winners_are_kept_but_not_used():
    shutil.copy(ROOT / "tests" / "tuning_format_1.json", cache.location())
    assert call().route == "unfused"
    fusedact.tune([call()])
    assert len(json.loads(cache.location().read_text())["machines"]["a machine"]) == 2


ENTRY = b'{"format": 1, "machines": {"m": {"p": %s}}}'


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b'{"format": 1, "mach',
        b"\xff\xfe\x00",
        b"[]",
        ENTRY % b'{"route": "triton", "block": [1e999, 2]}',
        b'{"format": "1"}',
        pytest.param(b"[" * 10**6, id="deep lists"),
        pytest.param(ENTRY % (b'{"route":' * 10**5 + b"0" + b"}" * 10**5), id="deep entry"),
        ENTRY % b'{"route": "fast", "block": null}',
        ENTRY % b'{"route": "triton", "block": [1]}',
        ENTRY % b'{"route": "library", "block": null, "gradient_kernel": 3}',
    ],
)
def test_a_damaged_cache_gives_one_warning_and_is_set_aside(content):
    cache.location().write_bytes(content)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        calls = [call(5), call(50)]
        fusedact.tune(calls)
    assert [str(cache.location()) in str(warning.message) for warning in caught] == [True]
    assert "tuned" in call().reason and cache.location().with_suffix(".damaged").read_bytes() == content


def test_a_later_format_is_not_overwritten():
    cache.location().write_text('{"format": 4}')
    with pytest.warns(RuntimeWarning, match="later release"), pytest.raises(RuntimeError, match="Not overwriting"):
        fusedact.tune([call()])
    assert cache.location().read_text() == '{"format": 4}'


def test_many_processes_lose_no_entry():
    code = """
import sys, torch, fusedact
from fusedact.policy import cache
for width in range(1, 21):
    with fusedact.record() as calls:
        fusedact.linear(torch.ones(1, width), torch.ones(int(sys.argv[1]), width))
    cache.store({calls[0].problem: cache.Name("library")})
"""
    ranks = [
        subprocess.Popen([sys.executable, "-W", "error::RuntimeWarning", "-c", code, rank], cwd=ROOT) for rank in "123"
    ]
    assert [rank.wait() for rank in ranks] == [0, 0, 0]
    (entries,) = json.loads(cache.location().read_text())["machines"].values()
    assert len(entries) == 60


def test_bad_use():
    with pytest.raises(TypeError, match="record"):
        fusedact.tune([(5, 4, 3)])
    with pytest.raises(TypeError, match="experimental must be True or False, got 'no'"):
        fusedact.tune([], experimental="no")
    pytest.importorskip("triton")
    with fusedact.testing.interpreted(), pytest.raises(RuntimeError, match="cannot be tuned"):
        fusedact.tune([call()])


def test_the_types_that_record_and_explain_return_are_public():
    assert type(call()) is fusedact.Call and type(fusedact.explain(torch.nn.Linear(2, 2))) is fusedact.Report
    assert {"Call", "Report"} <= set(fusedact.__all__)


def test_drift_and_outliers_cancel_in_the_ratio_of_two_times():
    drift = [1.0, 1.0, 1.0, 1.3, 1.6, 2.0, 1.1, 1.0, 1.0]
    first, second = [2 * speed for speed in drift], [3 * speed for speed in drift]
    first[0], second[4] = 40.0, 9.0
    steady = timing._steady({"first": first, "second": second})
    assert list(map(statistics.median, steady.values())) == pytest.approx([2.0, 3.0])


def test_a_compiled_function_follows_the_tuning():
    x, weight = torch.randn(6, 4), torch.randn(3, 4)
    torch.compiler.reset()
    layer = torch.compile(lambda x: fusedact.linear(x, weight, activation="gelu"), backend="aot_eager", fullgraph=True)
    with fusedact.record() as calls:
        layer(x)
        cache.store({calls[0].problem: cache.Name("library", "pytorch")})
        layer(x)
    assert ["tuned" in call.reason for call in calls] == [False, True]


def test_a_tilde_in_the_folders_name_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FUSEDACT_CACHE_DIR", "~/winners")
    assert cache.location() == tmp_path / "winners" / "tuning.json"
