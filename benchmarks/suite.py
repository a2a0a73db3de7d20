"""The repository's tests as jobs. pytest runs inside the workers, so that tests too leave the device to compile."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import turns
from benchmarks.job import ERROR, SKIPPED, Job, Result
from benchmarks.sources import ROOT

LONGEST_OUTPUT = 20_000  # characters of a failed job's output that go to the log


def listing_job(step: str, path: Path, tests_per_job: int, *, ignore: Path | None = None, **settings: Any) -> Job:
    """Collects the tests under `path`, and gives way to jobs that run them. `settings` are fields of those jobs."""
    template = Job(step, "", Result, memory=3 * 2**30, **settings)
    return Job(
        step,
        f"collecting {path.name}",
        partial(_collect, template, [str(path), *([f"--ignore={ignore}"] if ignore else [])], tests_per_job),
        late=template.late,
        lists=True,
        needs=["pytest"],
    )


class _Observer:
    """A pytest plugin that keeps only the wanted tests, or all of them, and notes what becomes of them."""

    def __init__(self, wanted: Sequence[str] | None = None) -> None:
        self.wanted = wanted
        self.items: list[Any] = []
        self.reports: list[Any] = []

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [item for item in items if self.wanted is None or item.nodeid in self.wanted]

    def pytest_collection_finish(self, session: Any) -> None:
        self.items = list(session.items)

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.reports.append(report)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self.reports.append(report)


def _pytest(arguments: Sequence[str], observer: _Observer) -> Result:
    import pytest

    # The tests need no plugin. Those that a machine happens to have could reorder them, and slow every job's start.
    without_plugins = mock.patch.dict(os.environ, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    with without_plugins, contextlib.redirect_stdout(io.StringIO()) as output:
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-c", str(ROOT / "pyproject.toml")]
        exit_status = pytest.main([*options, *arguments], plugins=[observer])
    facts = {"tests": dict(Counter(report.outcome for report in observer.reports))}
    if exit_status != pytest.ExitCode.OK:
        print(f"==== pytest {' '.join(arguments)}\n{output.getvalue()[-LONGEST_OUTPUT:]}")
        causes = [f"{report.nodeid}: {_first_error(report)}" for report in observer.reports if report.failed]
        return Result(ERROR, "; ".join(causes) or f"pytest ended with {exit_status!r}", facts)
    if observer.reports and all(report.skipped for report in observer.reports):
        return Result(SKIPPED, _reason_for_skipping(observer.reports[0]), facts)
    return Result(facts=facts)


def _first_error(report: Any) -> str:
    lines = report.longreprtext.splitlines() or ["it failed"]
    return next((line[1:].strip() for line in lines if line.startswith("E ")), lines[-1])[:200]


def _reason_for_skipping(report: Any) -> str:
    if hasattr(report, "wasxfail"):
        return "it is expected to fail"
    _file, _line, reason = report.longrepr
    return reason.removeprefix("Skipped: ")


def _collect(template: Job, arguments: Sequence[str], tests_per_job: int) -> Result:
    observer, jobs = _Observer(), []
    turns.take(turns.Turn.SHARED)  # a module may make tensors as it is imported
    result = _pytest(["--collect-only", *arguments], observer)
    for path, items in itertools.groupby(observer.items, key=lambda item: item.path):
        tests = [item.nodeid for item in items]
        for first in range(0, len(tests), tests_per_job):
            chosen = tests[first : first + tests_per_job]
            name = chosen[0] + f" and {len(chosen) - 1} more" * (len(chosen) > 1)
            jobs.append(replace(template, name=name, run=partial(_run, path, chosen)))
    return replace(result, more=tuple(jobs))


def _run(path: Path, tests: Sequence[str]) -> Result:
    turns.take(turns.Turn.SHARED)
    return _pytest([str(path)], _Observer(tests))
