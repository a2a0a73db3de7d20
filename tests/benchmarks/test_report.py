import json
import shutil
import subprocess

import pytest

from benchmarks import kernel_table, records, report, sources
from benchmarks.folder import Folder, Header
from benchmarks.job import Outcome

MACHINE = {"device": "Some GPU 80GB", "fusedact": "0.1.0", "torch": "2.11.0", "triton": "3.6.0"}


def test_the_committed_pages_are_current():
    """`python -m benchmarks.report` draws them again."""
    all_records = records.load_all()
    assert (report.PAGES / report.KERNELS_PAGE).read_text() == report.kernels_page(all_records)
    for name, record in all_records.items():
        assert (report.PAGES / f"{name}.md").read_text() == report.page(record, name)


def kernel_outcome(name, status, **kernels):
    digests = {kernel: digest or sources.kernel_digests()[kernel] for kernel, digest in kernels.items()}
    return Outcome("kernels", name, status, "a | b", 1.0, {"kernels": digests}, "2026-01-01", "abc")


def timed_outcome(step, *contenders):
    times = {name: {"device_us": 2.0, "wall_us": 3.0, "peak_bytes": 0} for name in ("eager", "fusedact", *contenders)}
    row = {"group": "layers", "name": "BERT", "dtype": "bfloat16", "mode": "forward", "route": "triton"}
    row |= {"flops": 1, "bytes": 1, "failures": {}, "contenders": times}
    return Outcome(step, "BERT", "passed", "", 1.0, {"row": row}, "2026-01-01", "abc")


def imported(tmp_path, name, *outcomes):
    folder = Folder(tmp_path / name)
    folder.open(Header(MACHINE, "sm_90", "bfloat16"))
    for outcome in outcomes:
        folder.append(outcome)
    report.import_run(folder, tmp_path / "results")
    return records.load_all(tmp_path / "results")


def test_a_run_without_rows_is_not_imported(tmp_path):
    with pytest.raises(ValueError, match="no rows"):
        imported(tmp_path, "run")
    assert not (tmp_path / "results").exists()


def test_the_table_says_what_ran_and_what_has_changed_since(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "commit_of", lambda digest: "1234567")
    all_records = imported(
        tmp_path,
        "first",
        kernel_outcome("a", "passed", matmul_tma=None, total_kernel=None, fold_kernel="older"),
        kernel_outcome("b", "hang", total_kernel=None),
        kernel_outcome("c", "skipped", sliding_kernel=None),
    )
    header, rows = kernel_table.table(all_records)
    assert header == ["Kernel", "[Some GPU 80GB](some-gpu-80gb.md), sm_90"]
    assert dict(rows).items() >= {
        ("`matmul_tma`", "passed at 1234567"),
        ("`total_kernel`", "**failed** at 1234567"),
        ("`fold_kernel`", "passed at 1234567, changed since"),
        ("`sliding_kernel`", "not run"),
    }
    assert kernel_table.proven(all_records, "sm_90") == {"matmul_tma"}
    assert kernel_table.proven(all_records, "sm_80") == set()
    assert "| kernels | `b` | hang | `a \\| b` |" in report.page(all_records["some-gpu-80gb"], "some-gpu-80gb")

    all_records = imported(tmp_path, "second", kernel_outcome("b", "passed", total_kernel=None))
    assert kernel_table.proven(all_records, "sm_90") == {"matmul_tma", "total_kernel"}


def test_importing_timed_rows(tmp_path):
    imported(tmp_path, "run", timed_outcome("peers", "compile"), timed_outcome("layers"))
    (row,) = json.loads((tmp_path / "results" / "some-gpu-80gb.json").read_text())["rows"]
    assert "compile" in row["contenders"] and row["commit"] == "uncommitted sources abc"
    pytest.importorskip("matplotlib")
    report.draw(tmp_path / "results", tmp_path / "pages")
    assert "| BERT | triton |" in (tmp_path / "pages" / "some-gpu-80gb.md").read_text()
    assert (tmp_path / "pages" / "some-gpu-80gb.svg").exists()


def test_a_folder_that_is_not_a_run(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        report.main([str(tmp_path)])
    assert "not the folder of an acceptance run" in capsys.readouterr().err


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_copy_without_git_is_traced_to_its_commit(tmp_path):
    def commit(source):
        (tmp_path / "triton_kernels" / "kernel.py").write_text(source)
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Change"]):
            subprocess.run(["git", *command], cwd=tmp_path, check=True, capture_output=True)
        return sources.package_digest(tmp_path), *sources.git("rev-parse", "--short", "HEAD", root=tmp_path)

    for folder in sources.PACKAGE_FOLDERS:
        (tmp_path / folder).mkdir()
    (tmp_path / "fusedact" / "triton_kernels").symlink_to("../triton_kernels")
    for digest, expected in [commit("a = 1"), commit("a = 2")]:
        assert sources.commit_of(digest, tmp_path) == expected
    (tmp_path / "fusedact" / "new.py").touch()
    assert sources.commit_of(sources.package_digest(tmp_path), tmp_path) is None
