"""Outcomes as Markdown, for the end of a run and for a device's page."""

from __future__ import annotations

import statistics
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from benchmarks.job import PASSED, SKIPPED, Job, Outcome
from fusedact.bench.harness import Row, speedup

Runs = list[Row]  # of one row, with an entry for each process that timed it

LEVEL = 1.02  # memory has levelled off if the last pass holds at most this much of what the second did
MOST_FAILURES = 20  # that a run's ending lists


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)) + "\n"


def sections(outcomes: Sequence[Outcome]) -> dict[tuple[str, str, str], list[Runs]]:
    """The timed rows by kind, mode and dtype. Of each row, only the processes of its latest step and source count."""
    by_row = defaultdict(list)
    for outcome in sorted(outcomes, key=lambda outcome: outcome.step == "peers"):  # those have more contenders
        if "contenders" in (row := outcome.facts):
            by_row[_kind(row), row["mode"], row["dtype"], row["name"], row.get("activation")].append(outcome)
    grouped = defaultdict(list)
    for (kind, mode, dtype, *_), timings in by_row.items():
        latest = timings[-1].step, timings[-1].sources
        grouped[kind, mode, dtype].append([each.facts for each in timings if (each.step, each.sources) == latest])
    return grouped


def _kind(row: Row) -> str:
    """The set of rows over which means are taken."""
    if row["group"] != "convolutions":
        return row["group"]
    shape = "depthwise" if "depthwise" in row["name"] else "1x1" if " 1x1/" in row["name"] else "dense 3x3 and 7x7"
    return f"{shape} convolutions, {row['name'][-4:]}"


def speedups(runs: Runs, of: str = "fusedact", over: str = "eager") -> list[float]:
    return [speedup(row, over, of) for row in runs if {of, over} <= row["contenders"].keys()]


def measure(runs: Runs, contender: str, name: str) -> float:
    return statistics.median(row["contenders"][contender][name] for row in runs if contender in row["contenders"])


def _figure(values: Sequence[float]) -> str:
    """The median over the processes, with their range."""
    if len(values) > 1:
        return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"
    return "".join(f"{value:.2f}" for value in values)


def _contenders(runs: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in runs for name in row["contenders"] if name != "eager"))


def summary(outcomes: Sequence[Outcome]) -> str:
    lines = []
    for key, rows in sections(outcomes).items():
        if "sizes" not in rows[0][0]:
            auto = [statistics.median(speedups(runs)) for runs in rows]
            over_best = [min(statistics.median(speedups(runs, over=peer)) for peer in _peers(runs)) for runs in rows]
            triton = [ratio for runs in rows for ratio in speedups(runs, "fusedact, triton")]
            lines.append([*key, len(rows), *map(_mean_and_worst, (auto, over_best, triton))])
    header = ["rows of", "mode", "dtype", "count", "over eager", "over the best peer", "Triton route over eager"]
    return markdown_table(header, lines) if lines else ""


def _mean_and_worst(ratios: Sequence[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}" if ratios else ""


def _peers(runs: Runs) -> list[str]:
    return ["eager", *(name for name in _contenders(runs) if not name.startswith("fusedact"))]


def section(rows: Sequence[Runs], ceilings: Row | None = None) -> str:
    lines = []
    for runs in rows:
        first, (ours, *_) = runs[0], _contenders(runs)
        cells = {"": ", ".join(filter(None, (first["name"], first.get("activation"))))}
        cells |= {"processes": len(runs)} if "op" not in first else {}
        cells |= _over_sizes(runs) if "sizes" in first else {"route": first["route"]}
        cells |= {f"{clock} ms": f"{measure(runs, ours, f'{clock}_us') / 1e3:.3g}" for clock in ("device", "wall")}
        if ceilings and "flops" in first:
            floor = max(first[key] / ceilings[key] for key in ("flops", "bytes"))
            cells["of roofline"] = f"{floor * 1e6 / measure(runs, ours, 'device_us'):.0%}"
        sides = [name for name in _contenders(runs) if "op" not in first or name == ours] + ["eager"]
        peaks = [f"{measure(runs, name, 'peak_bytes') / 2**20:.1f}" for name in sides]
        cells["peak MiB, eager's last"] = " / ".join(peaks)
        lines.append(cells | {f"{name} / eager": _figure(speedups(runs, name)) for name in _contenders(runs)})
    header = list(dict.fromkeys(column for cells in lines for column in cells))
    return markdown_table(header, ([cells.get(column, "") for column in header] for cells in lines))


def _over_sizes(runs: Runs) -> dict[str, str]:
    ratios = {size: [row["sizes"][size] for row in runs] for size in runs[0]["sizes"]}
    worst = min(ratios, key=lambda size: statistics.median(ratios[size]))
    growth = [row["held_bytes"][-1] / row["held_bytes"][1] for row in runs]
    verdict = "levels off" if statistics.median(growth) <= LEVEL else "**grows**"
    return {"worst size / eager": f"{_figure(ratios[worst])} at {worst}", "memory": f"{verdict}: {_figure(growth)}"}


def counts(outcomes: Sequence[Outcome], unfinished: Sequence[Job] = ()) -> str:
    tally = Counter((outcome.step, "failed" if outcome.failed else outcome.status) for outcome in outcomes)
    tally.update((job.step, "left") for job in unfinished)
    steps, columns = dict.fromkeys(step for step, _ in tally), [PASSED, "failed", SKIPPED, "left"]
    return markdown_table(["step", *columns], ([step, *(tally[step, column] for column in columns)] for step in steps))


def line(outcome: Outcome) -> str:
    row = outcome.facts
    if "contenders" not in row or outcome.failed:
        cause = textwrap.shorten(outcome.cause, 240, placeholder=" ...")
        return ": ".join(filter(None, (outcome.name, outcome.status, cause)))
    notes = [f"{name} {speedup(row, of=name):.2f}x" for name in _contenders([row])]
    notes += [f"{name} failed: {error}" for name, error in row["failures"].items()]
    return f"{outcome.name}: {'; '.join(notes)}" + (f" ({row['route']})" if "route" in row else "")


def ending(outcomes: Sequence[Outcome], unfinished: Sequence[Job], cut: Sequence[Job]) -> str:
    """`cut` are the unfinished jobs that were running when the run ended."""
    whole_models = [section(rows) for rows in sections(outcomes).values() if "op" not in rows[0][0]]
    failures = [f"FAILED {outcome.step}: {line(outcome)}" for outcome in outcomes if outcome.failed]
    parts = ["", *whole_models, summary(outcomes), counts(outcomes, unfinished), *failures[:MOST_FAILURES]]
    return "\n".join(parts + [f"Cut short: {job.step}: {job.name}" for job in cut])
