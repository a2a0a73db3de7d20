"""Draws docs/results/ from benchmarks/results/: a page for each device, and which kernel has run where.

Given the output of a run, it first takes that run's rows into benchmarks/results/.
"""

from __future__ import annotations

import argparse
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks import kernel_table, records, sources, tables
from benchmarks.job import PASSED, Outcome
from benchmarks.records import RESULTS, Record

PAGES = sources.ROOT / "docs" / "results"
KERNELS_PAGE = "kernels-on-gpus.md"


def import_run(output: Path, results: Path = RESULTS) -> Path:
    """Merge the run into its device's file. A row that ran without git gets the commit that has its sources."""
    path = output / records.IN_A_FOLDER if output.is_dir() else output
    if not path.is_file():
        raise ValueError(f"{output} is not the output of a run: there is no {path}")
    run = Record.load(path)
    if run.rehearsal:
        raise ValueError(f"{output} holds a rehearsal, which ran without a GPU and says nothing about one")
    if not run.outcomes:
        raise ValueError(f"{output} holds no rows: the run ended before any had finished")
    commits = {digest: sources.commit_of(digest) for digest in {outcome.sources for outcome in run.outcomes}}
    record = replace(run, outcomes=[]).resume(results / run.file_name)
    for outcome in run.outcomes:
        record.add(replace(outcome, commit=outcome.commit or commits[outcome.sources]))
    record.save(results / run.file_name)
    return results / run.file_name


def _current(record: Record) -> list[Outcome]:
    """Those of the latest torch and Triton. The file keeps older ones, which default rules may cite."""
    return [outcome for outcome in record.outcomes if outcome.versions == record.outcomes[-1].versions]


def _whole_models(record: Record) -> list[tables.Runs]:
    """In the first dtype that has any, with the fine-tuning steps first."""
    sections, models = tables.sections(_current(record)), []
    for wanted in "finetuning", "models":
        models += [runs for (kind, _, _), rows in sections.items() if kind == wanted for runs in rows]
    return [runs for runs in models if runs[0]["dtype"] == models[0][0]["dtype"]]


def page(record: Record, name: str) -> str:
    outcomes = _current(record)
    stamps = ", ".join(sorted({f"{outcome.code} ({outcome.date})" for outcome in outcomes}))
    ceilings = {outcome.facts["dtype"]: outcome.facts for outcome in outcomes if outcome.name == "ceilings"}
    ceilings = {dtype: rates for dtype, rates in ceilings.items() if "flops" in rates}
    parts = [
        f"# Results: {record.device}\n",
        f"Drawn by `python -m benchmarks.report` from `benchmarks/results/{name}.json`. "
        "[Performance](../performance.md#method) gives the method. Ratios above 1 are faster.\n",
        f"{outcomes[-1].versions}, fusedact at {stamps}.\n",
    ]
    for dtype, rates in ceilings.items():
        rate, bandwidth = f"{rates['flops'] / 1e9:,.0f} GFLOP/s", f"{rates['bytes'] / 1e9:,.0f} GB/s"
        parts.append(f"In {dtype}, a matmul reached {rate} and a copy {bandwidth}.\n")
    if _whole_models(record):
        parts.append(f"![Whole models' speed and memory beside eager's]({name}-models.svg)\n")
    parts.append(tables.summary(outcomes))
    for (kind, mode, dtype), rows in tables.sections(outcomes).items():
        parts += [f"## {kind[0].upper()}{kind[1:]}: {mode}, {dtype}\n", tables.section(rows, ceilings.get(dtype))]
        for row, *_ in rows:
            parts += [f"{peer} failed on {row['name']}: {_code(error)}\n" for peer, error in row["failures"].items()]
    parts += ["## Every step\n", tables.counts(outcomes)]
    others = [outcome for outcome in outcomes if outcome.status != PASSED]
    if others:
        lines = ([outcome.step, _code(outcome.name), outcome.status, _code(outcome.cause)] for outcome in others)
        parts.append(tables.markdown_table(["step", "row", "outcome", "cause"], lines))
    return "\n".join(parts)


def _code(text: str) -> str:
    """Any text as code in one cell, where it can neither end the cell nor look like a link."""
    text = textwrap.shorten(text, 200, placeholder=" ...").replace("`", "'").replace("|", "\\|").replace("](", "] (")
    return f"`{text}`"


def draw(results: Path = RESULTS, pages: Path = PAGES) -> None:
    from benchmarks import plots  # the machine that runs the benchmark need not have matplotlib

    all_records = records.load_all(results)
    pages.mkdir(exist_ok=True)
    (pages / KERNELS_PAGE).write_text(kernel_table.page(all_records))
    for name, record in all_records.items():
        if record.outcomes:
            (pages / f"{name}.md").write_text(page(record, name))
        if models := _whole_models(record):
            plots.whole_models(models, record.device, pages / f"{name}-models.svg")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("outputs", nargs="*", type=Path, metavar="OUTPUT", help="the file or folder of a run")
    for output in parser.parse_args(arguments).outputs:
        try:
            print(f"Wrote {import_run(output)}")
        except ValueError as error:
            parser.error(str(error))
    draw()


if __name__ == "__main__":
    main()
