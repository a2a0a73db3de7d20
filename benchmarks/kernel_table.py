"""Which kernel has run on which GPU and in the PTX executor, and whether its source has changed since."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from benchmarks import records
from benchmarks.job import SKIPPED
from benchmarks.records import Record
from benchmarks.sources import kernel_digests
from benchmarks.tables import markdown_table

INTRODUCTION = """# Which kernel has run where

Drawn by `python -m benchmarks.report` from the imported [acceptance runs](../acceptance.md). The executor runs a
kernel's compiled PTX on a CPU, so its column says nothing of a real GPU.
A kernel has passed when every case that launched it matched float64. It has changed when its code differs,
or that of a function that it calls or of an epilogue.

"""


class Standing(NamedTuple):
    passed: bool
    current: bool  # the kernel's source is still the one that ran
    code: str

    def __str__(self) -> str:
        text = f"{'passed' if self.passed else '**failed**'} at {self.code}"
        return text if self.current else f"{text}, changed since"


def standing(record: Record, kernel: str) -> Standing | None:
    """From the cases that ran today's source if any did, and else from those of the latest source that ran."""
    runs = [run for run in record.outcomes if run.status != SKIPPED and kernel in run.facts.get("kernels", ())]
    if not runs:
        return None
    digests, today = [run.facts["kernels"][kernel] for run in runs], kernel_digests()[kernel]
    digest = today if today in digests else digests[-1]
    runs = [run for run in runs if run.facts["kernels"][kernel] == digest]
    failures = [run for run in runs if run.failed]
    return Standing(not failures, digest == today, (failures or runs)[-1].code)


def proven(devices: Mapping[str, Record], architecture: str | None) -> set[str]:
    """The kernels that have passed, as they are today, on a GPU of this architecture."""
    alike = [record for record in devices.values() if record.architecture == architecture]
    standings = [(kernel, standing(record, kernel)) for record in alike for kernel in kernel_digests()]
    return {kernel for kernel, found in standings if found and found.passed and found.current}


def page(devices: Mapping[str, Record]) -> str:
    gpus = {
        f"[{record.device}]({name}.md), {record.architecture}": record
        for name, record in devices.items()
        if record.architecture is not None
    }
    columns = {"PTX executor": Record.load(records.EXECUTED), **(gpus or {"Any GPU": Record("")})}
    rows = [
        [f"`{kernel}`", *(standing(record, kernel) or "not run" for record in columns.values())]
        for kernel in kernel_digests()
    ]
    return INTRODUCTION + markdown_table(["Kernel", *columns], rows)
