"""Time fused layers against eager PyTorch on this machine, in about a minute."""

from __future__ import annotations

import argparse
import itertools
import json
import statistics

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

from fusedact.bench.harness import MODES, Row, machine, prepare, speedup
from fusedact.cli import selection

SECONDS = 0.4  # for each contender in each row


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the rows as JSON instead of a table")


def run(arguments: argparse.Namespace) -> int:
    device, dtype = arguments.device, selection.dtype(arguments)
    jobs = list(itertools.product(MODES, selection.cases(arguments)))
    progress = track(jobs, "Timing", console=Console(stderr=True), transient=True)
    rows = [prepare(case, device, dtype, training, {}).measure(device, SECONDS) for training, case in progress]
    if arguments.json:
        print(json.dumps({"machine": machine(device), "rows": rows}, indent=1))
        return 0
    console = Console(highlight=False, width=None if Console().is_terminal else 120)
    console.print(", ".join(f"{key} {value}" for key, value in machine(device).items()), markup=False)
    for mode in MODES.values():
        console.print(_table([row for row in rows if row["mode"] == mode]))
    return 0


def _table(rows: list[Row]) -> Table:
    numbers = [Column(header, justify="right") for header in ("time", "vs eager", "peak memory", "eager's")]
    mean = statistics.geometric_mean(map(speedup, rows))
    title, caption = f"{rows[0]['mode']}, {rows[0]['dtype']}", f"geometric mean: {mean:.2f}x eager"
    table = Table("layer", "activation", "route", *numbers, title=title, caption=caption, box=box.SIMPLE_HEAD)
    for row in rows:
        ours, eager = row["contenders"]["fusedact"], row["contenders"]["eager"]
        memory = [f"{contender['peak_bytes'] / 2**20:.1f} MiB" for contender in (ours, eager)]
        time = f"{ours['device_us'] / 1e3:.3f} ms"
        table.add_row(row["name"], row["activation"], row["route"], time, f"{speedup(row):.2f}x", *memory)
    return table
