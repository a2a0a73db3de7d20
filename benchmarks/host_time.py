"""The host's time for one repeated call, with Triton's real launcher over a stub driver: python -m benchmarks.host_time

It needs no GPU. It covers the dispatch, the output's allocation on the CPU, and the launcher, but not the time that a
real driver would take. Each row is compared with a tiny eager linear and relu on the CPU, timed in turns with it.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F

import fusedact
from benchmarks.stub_driver import H100, StubDriver, obstacle
from fusedact.bench.harness import machine
from fusedact.policy.device import stand_in
from fusedact.policy.timing import race
from fusedact.triton_kernels.common.direct import encoded

CPU = torch.device("cpu")
EAGER = "eager linear and relu, 8x8 on the CPU"


def eager_call() -> Callable[[], object]:
    x, weight, bias = torch.ones(8, 8), torch.ones(8, 8), torch.ones(8)
    return lambda: F.relu(F.linear(x, weight, bias))


def fused_call(stub: StubDriver, rows: int, kernel: str) -> Callable[[], object]:
    """A linear layer with relu, whose number of rows must lead to `kernel`."""
    x, weight, bias = (torch.empty(shape, dtype=torch.bfloat16) for shape in [(rows, 128), (256, 128), (256,)])

    def call() -> object:
        return fusedact.linear(x, weight, bias, activation="relu")

    with stub.watch() as launches:
        call()
    if [launch.name for launch in launches] != [kernel]:
        raise RuntimeError(f"{rows} rows should launch {kernel}, but launched {[launch.name for launch in launches]}")
    return call


def measure(seconds: float) -> dict[str, float]:
    """Seconds for one call, by row."""
    stub = StubDriver()
    torch.set_num_threads(1)
    # With as few SMs as this, a small output reaches the TMA kernel. The CPU's allocator is slow for large ones.
    with stand_in("cpu", H100._replace(multiprocessors=2)), fusedact.options(route="triton"):
        pointers, tma = fused_call(stub, 8, "matmul_pointer"), fused_call(stub, 128, "matmul_tma")

        def tma_at_new_addresses() -> object:
            encoded.cache_clear()
            return tma()

        calls = {EAGER: eager_call(), "pointer kernel": pointers, "TMA kernel": tma}
        timings = race(calls | {"TMA kernel, at new addresses": tma_at_new_addresses}, CPU, seconds)
    return {name: timing.wall for name, timing in timings.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_time", description=__doc__)
    parser.add_argument("--seconds", type=float, default=2.0, help="how long to time each row (default: 2)")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    arguments = parser.parse_args()
    if (reason := obstacle()) is not None:
        sys.exit(f"Host time cannot be measured here. {reason}.")

    times = measure(arguments.seconds)
    rows = [{"call": name, "microseconds": time * 1e6, "ratio": time / times[EAGER]} for name, time in times.items()]
    setting = machine(CPU)
    print(", ".join(f"{key} {value}" for key, value in setting.items()))
    print("\n| Call | Microseconds | Times eager |\n| --- | --- | --- |")
    for row in rows:
        print("| {call} | {microseconds:.1f} | {ratio:.2f} |".format(**row))
    if arguments.json:
        arguments.json.write_text(json.dumps({"machine": setting, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
