"""Draws docs/results/ from benchmarks/results/: a page of tables and a plot for each device."""

from __future__ import annotations

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fusedact.bench.harness import Row, speedup

ROOT = Path(__file__).resolve().parent.parent
RESULTS, PAGES = ROOT / "benchmarks" / "results", ROOT / "docs" / "results"


def save(path: Path, results: dict[str, Any]) -> None:
    """A row a line, so that a new run's diff can be read."""
    head = json.dumps({key: value for key, value in results.items() if key != "rows"})[:-1]
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_text(head + ', "rows": [\n' + ",\n".join(map(json.dumps, results["rows"])) + "\n]}\n")
    draft.replace(path)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)) + "\n"


def kind(row: Row) -> str:
    """The set of rows over which means are taken."""
    if row["group"] != "convolutions":
        return row["group"]
    shape = "depthwise" if "depthwise" in row["name"] else "1x1" if " 1x1/" in row["name"] else "dense 3x3 and 7x7"
    return f"{shape} convolutions, {row['name'][-4:]}"


def over_best_peer(row: Row) -> float:
    return min(speedup(row, over=name) for name in row["contenders"] if not name.startswith("fusedact"))


def sections(results: dict[str, Any]) -> dict[tuple[str, str, str], list[Row]]:
    grouped = defaultdict(list)
    for row in results["rows"]:
        grouped[row["dtype"], kind(row), row["mode"]].append(row)
    return grouped


def page(results: dict[str, Any], name: str) -> str:
    machine, mean = results["machine"], statistics.geometric_mean
    commits = ", ".join(sorted({f"{row['commit']} ({row['date']})" for row in results["rows"]}))
    ceilings = "; ".join(
        f"{rates['flops'] / 1e9:,.0f} GFLOP/s and {rates['bytes'] / 1e9:,.0f} GB/s in {dtype}"
        for dtype, rates in results["ceilings"].items()
    )
    summary = [
        [*key, len(rows), *(f"{f(map(ratio, rows)):.2f}" for ratio in (speedup, over_best_peer) for f in (mean, min))]
        for key, rows in sections(results).items()
    ]
    parts = [
        f"# Results: {machine['device']}\n",
        f"Drawn by `python -m benchmarks.report` from `benchmarks/results/{name}.json`. "
        "[Performance](../performance.md) gives the method. Ratios above 1 are faster.\n",
        f"torch {machine['torch']}, Triton {machine['triton']}, fusedact at {commits}.\n",
        f"Measured matmul rate and copy bandwidth: {ceilings}.\n",
        f"![Each row's speed over eager]({name}.svg)\n",
        markdown_table(
            ["dtype", "rows of", "mode", "count", "over eager: mean", "worst", "over the best peer: mean", "worst"],
            summary,
        ),
    ]
    for (dtype, title, mode), rows in sections(results).items():
        parts += [f"## {title[0].upper()}{title[1:]}: {mode}, {dtype}\n", _table(rows, results["ceilings"][dtype])]
        parts += [
            f"{peer} failed on {row['name']}: `{error}`\n" for row in rows for peer, error in row["failures"].items()
        ]
    return "\n".join(parts)


def _table(rows: list[Row], ceilings: dict[str, float]) -> str:
    names = [name for name in dict.fromkeys(name for row in rows for name in row["contenders"]) if name != "eager"]

    def cells(row: Row) -> list[str]:
        ours, eager = row["contenders"]["fusedact"], row["contenders"]["eager"]
        floor = max(row[key] / ceilings[key] for key in ("flops", "bytes")) if "flops" in row else None
        return [
            ", ".join(filter(None, (row["name"], row.get("activation")))),
            row["route"],
            f"{ours['device_us'] / 1e3:.3g}",
            f"{ours['wall_us'] / 1e3:.3g}",
            f"{floor * 1e6 / ours['device_us']:.0%}" if floor else "",
            f"{ours['peak_bytes'] / 2**20:.1f} / {eager['peak_bytes'] / 2**20:.1f}",
            *(f"{speedup(row, of=name):.2f}" if name in row["contenders"] else "" for name in names),
        ]

    header = [
        "",
        "route",
        "device ms",
        "wall ms",
        "of roofline",
        "peak MiB: ours / eager",
        *(f"{name} / eager" for name in names),
    ]
    return markdown_table(header, map(cells, rows))


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    grouped = sections(results)
    figure = Figure(figsize=(9, 1 + 0.24 * len(grouped)), layout="constrained")
    axes = figure.subplots()
    for position, rows in enumerate(grouped.values()):
        ratios = [speedup(row) for row in rows]
        axes.plot(ratios, [position] * len(ratios), "o", color="tab:blue", alpha=0.4, markersize=4)
        axes.plot(statistics.geometric_mean(ratios), position, "|", color="black", markersize=12)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_yticks(range(len(grouped)), [", ".join(key) for key in grouped], fontsize=8)
    axes.invert_yaxis()
    axes.set(xlabel="speed over eager: each row, and the geometric mean", title=results["machine"]["device"])
    with rc_context({"svg.hashsalt": "fusedact", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    PAGES.mkdir(exist_ok=True)
    for path in RESULTS.glob("*.json"):
        results = json.loads(path.read_text())
        (PAGES / f"{path.stem}.md").write_text(page(results, path.stem))
        plot(results, PAGES / f"{path.stem}.svg")


if __name__ == "__main__":
    main()
