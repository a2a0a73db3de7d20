import shutil
import subprocess
from dataclasses import replace

import pytest

from benchmarks import kernel_table, records, report, sources, tables
from benchmarks.job import Outcome
from benchmarks.records import Record


def test_the_committed_pages_are_current():
    """`python -m benchmarks.report` draws them again."""
    all_records = records.load_all()
    assert (report.PAGES / report.KERNELS_PAGE).read_text() == kernel_table.page(all_records)
    for name, record in all_records.items():
        assert (report.PAGES / f"{name}.md").read_text() == report.page(record, name)


def test_the_kernel_report_has_a_cell_for_each_column():
    pytest.importorskip("triton")
    from benchmarks import kernel_report

    rows = list(kernel_report.rows(next(iter(kernel_report.entries())), "sm_90"))
    assert rows and {len(row) for row in rows} == {len(kernel_report.HEADER)}


def kernel_outcome(name, status, **kernels):
    digests = {kernel: digest or sources.kernel_digests()[kernel] for kernel, digest in kernels.items()}
    return Outcome("kernels", name, status, "a | b", {"kernels": digests}, sources="abc")


def model_outcome(process, speedup, step="models", peers=(), **facts):
    times = {"eager": 6.0, "fusedact": 6.0 / speedup} | dict.fromkeys(peers, 6.0)
    contenders = {name: {"device_us": time, "wall_us": time, "peak_bytes": 1} for name, time in times.items()}
    row = {"group": "models", "name": "BERT", "dtype": "bfloat16", "mode": "forward", "route": "2 triton"}
    row |= {"failures": {}, "contenders": contenders, **facts}
    return Outcome(step, f"BERT, process {process}", "passed", "", row, sources="abc")


def imported(tmp_path, *outcomes):
    Record("Some GPU 80GB", "sm_90", outcomes=list(outcomes)).save(tmp_path / "run" / records.IN_A_FOLDER)
    report.import_run(tmp_path / "run", tmp_path / "results")
    return records.load_all(tmp_path / "results")


@pytest.fixture
def _committed(monkeypatch):
    monkeypatch.setattr(sources, "commit_of", lambda digest: "1234567")


def test_a_run_without_rows_is_not_imported(tmp_path):
    with pytest.raises(ValueError, match="no rows"):
        imported(tmp_path)
    assert not (tmp_path / "results").exists()


@pytest.mark.usefixtures("_committed")
def test_the_table_says_what_ran_and_what_has_changed_since(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "EXECUTED", tmp_path / "executor.json")
    executed = replace(kernel_outcome("a, sm_90", "passed", sliding_kernel=None), commit="7654321")
    Record("CPU", outcomes=[executed]).save(records.EXECUTED)
    all_records = imported(
        tmp_path,
        kernel_outcome("a", "passed", matmul_tma=None, total_kernel=None, fold_kernel="older"),
        kernel_outcome("b", "hang", total_kernel=None),
        kernel_outcome("c", "skipped", sliding_kernel=None),
    )
    assert set(kernel_table.page(all_records).splitlines()) >= {
        "| Kernel | PTX executor | [Some GPU 80GB](some-gpu-80gb.md), sm_90 |",
        "| `matmul_tma` | not run | passed at 1234567 |",
        "| `total_kernel` | not run | **failed** at 1234567 |",
        "| `fold_kernel` | not run | passed at 1234567, changed since |",
        "| `sliding_kernel` | passed at 7654321 | not run |",
    }
    assert kernel_table.proven(all_records, "sm_90") == {"matmul_tma"}
    assert kernel_table.proven(all_records, "sm_80") == set()
    assert "| kernels | `b` | hang | `a \\| b` |" in report.page(all_records["some-gpu-80gb"], "some-gpu-80gb")

    all_records = imported(tmp_path, kernel_outcome("b", "passed", total_kernel=None))
    assert kernel_table.proven(all_records, "sm_90") == {"matmul_tma", "total_kernel"}


def test_a_models_figure_is_the_median_of_its_processes_with_their_range():
    outcomes = [model_outcome(process, speedup) for process, speedup in enumerate([1.5, 0.6, 1.2])]
    assert "| 1.20 (0.60 to 1.50) |" in tables.ending(outcomes, [], [])
    of_new_code = replace(model_outcome(0, 2.0), sources="edited")
    assert "| 2.00 |" in tables.ending([*outcomes[1:], of_new_code], [], [])


@pytest.mark.parametrize(("held", "verdict"), [([90, 100, 101], "levels off"), ([90, 100, 110], "**grows**")])
def test_a_row_over_sizes_gives_its_worst_size_and_whether_memory_levels_off(held, verdict):
    ratios = [{"a": 0.5, "b": 0.9}, {"a": 1.4, "b": 1.0}, {"a": 1.5, "b": 1.1}]
    outcomes = [model_outcome(process, 1, sizes=sizes, held_bytes=held) for process, sizes in enumerate(ratios)]
    assert f"| 1.00 (0.90 to 1.10) at b | {verdict}" in tables.ending(outcomes, [], [])


@pytest.mark.usefixtures("_committed")
def test_a_page_has_the_rows_with_the_most_peers_and_the_latest_versions(tmp_path):
    pytest.importorskip("matplotlib")
    older = replace(model_outcome(2, 1, name="Older"), versions="an older torch")
    imported(tmp_path, older, model_outcome(1, 1.5, "peers", ["compile"]), model_outcome(1, 3.0))
    report.draw(tmp_path / "results", tmp_path / "pages")
    page = (tmp_path / "pages" / "some-gpu-80gb.md").read_text()
    assert "| 1.50 | 1.00 |" in page and "Older" not in page
    assert (tmp_path / "pages" / "some-gpu-80gb-models.svg").exists()


def test_a_folder_that_is_not_a_run(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        report.main([str(tmp_path)])
    assert "not the output of a run" in capsys.readouterr().err


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_copy_without_git_is_traced_to_its_commit(tmp_path):
    def commit(source):
        (tmp_path / "fusedact" / "kernel.py").write_text(source)
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Change"]):
            subprocess.run(["git", *command], cwd=tmp_path, check=True, capture_output=True)
        return sources.package_digest(tmp_path), *sources.git("rev-parse", "--short", "HEAD", root=tmp_path)

    (tmp_path / "fusedact").mkdir()
    for digest, expected in [commit("a = 1"), commit("a = 2")]:
        assert sources.commit_of(digest, tmp_path) == expected
    (tmp_path / "fusedact" / "new.py").touch()
    assert sources.commit_of(sources.package_digest(tmp_path), tmp_path) is None
