"""Run the benchmark on this machine's GPU or CPU, save its rows, and redraw the docs' tables and plots from them."""

from __future__ import annotations

import argparse
import datetime
import json
import math
import os
import re
import subprocess
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

import fusedact
from benchmarks import jobs, report, schedule
from benchmarks.jobs import GROUPS
from fusedact.bench import harness
from fusedact.bench.harness import Row
from fusedact.timing import race

QUICK_SECONDS = 7 * 60  # no row starts after this


def ceilings(device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """This machine's matmul rate and copy bandwidth, which make the roofline."""
    size = 8192 if device.type == "cuda" else 2048 if dtype == torch.float32 else 512
    a, source = torch.randn(size, size, device=device, dtype=dtype), torch.ones(2**26, device=device)
    target = torch.empty_like(source)
    matmuls = {"eager": lambda: a @ a.T, "fusedact": lambda: fusedact.linear(a, a)}  # oneDNN can be twice as fast
    times = race({**matmuls, "copy": lambda: target.copy_(source)}, device, 1.0)
    fastest = min(times[name].device for name in matmuls)
    return {"flops": 2 * size**3 / fastest, "bytes": 2 * source.nbytes / times["copy"].device}


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=[*GROUPS, "models"], default=[*GROUPS, "models"])
    parser.add_argument("--only", default="", metavar="REGEX", help="only the rows whose names match")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="bfloat16" if gpu else "float32")
    parser.add_argument(
        "--compile",
        choices=["all", "sample", "none"],
        default="sample",
        help="on which rows to race torch.compile (default: those of `fusedact bench`, and the models)",
    )
    parser.add_argument("--quick", action="store_true", help="only the rows of `fusedact bench`, without max-autotune")
    parser.add_argument("--routes", action="store_true", help="also race the forced Triton and library routes")
    parser.add_argument("--seconds", type=float, default=0.4, help="for each contender in each row")
    parser.add_argument("--workers", type=int, default=1, help="processes that compile at once, and then time in turns")
    parser.add_argument(
        "--output", type=Path, help="write here instead of benchmarks/results/, and leave the docs alone"
    )
    options = parser.parse_args()
    if options.workers < 1 or not 0 <= options.seconds < math.inf:
        parser.error("--workers must be at least 1, and --seconds at least 0")
    if options.output and options.output.is_dir():
        parser.error(f"--output must name a file, and {options.output} is a folder")
    try:
        re.compile(options.only)
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")

    start, device, dtype = (
        time.perf_counter(),
        torch.empty(0, device="cuda" if gpu else "cpu").device,
        getattr(torch, options.dtype),
    )
    machine = harness.machine(device)
    path = options.output or report.RESULTS / f"{re.sub('[^a-z0-9]+', '-', machine['device'].lower()).strip('-')}.json"
    results: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {}
    if results.get("machine") != machine:  # rows of other versions would not be comparable
        results = {"machine": machine, "ceilings": {}, "rows": []}
    results["ceilings"][options.dtype] = ceilings(device, dtype)
    commit = subprocess.run(
        ["git", "describe", "--always", "--dirty"], capture_output=True, text=True, cwd=report.ROOT
    ).stdout.strip()
    stamp = {"commit": commit or None, "date": datetime.date.today().isoformat()}

    rows = {_identity(row): row for row in results["rows"]}
    for row in schedule.run(partial(jobs.select, options, device, dtype), device, options.workers):
        ratios = [f"{other} {harness.speedup(row, of=other):.2f}x" for other in row["contenders"] if other != "eager"]
        label = ", ".join(row[key] for key in ("name", "activation", "mode", "route") if key in row)
        print(f"{label}: {', '.join(ratios)}", row["failures"] or "", flush=True)
        rows[_identity(row)] = row | stamp
        report.save(path, results | {"rows": list(rows.values())})
        if options.quick and time.perf_counter() - start > QUICK_SECONDS:
            print("Out of time: the remaining rows were not run.")
            break
    if options.output is None:
        report.main()


def _identity(row: Row) -> tuple[Any, ...]:
    return row["group"], row["name"], row.get("activation"), row["dtype"], row["mode"]


if __name__ == "__main__":
    main()
