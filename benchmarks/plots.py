"""The plot of a device's whole models: their speed and their peak memory, beside eager's."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.tables import Runs, measure, speedups
from fusedact.bench.harness import MODES

_BARS = {
    "fusedact": ("fuse(model)", "tab:blue"),
    "fusedact, logits=False": ("fuse(model, logits=False)", "tab:green"),
    "fusedact, frozen": ("fuse(model, freeze=True)", "tab:orange"),
}


def whole_models(models: Sequence[Runs], device: str, path: Path) -> None:
    figure = Figure(figsize=(11, 1.4 + 0.34 * len(models)), layout="constrained")
    (speed, memory), legend, labels = figure.subplots(1, 2, sharey=True), {}, []
    for position, runs in enumerate(models):
        labels.append(runs[0]["name"] + (", training" if runs[0]["mode"] == MODES[True] else ""))
        contenders = [name for name in _BARS if name in runs[0]["contenders"]]
        height = 0.8 / len(contenders)
        for index, name in enumerate(contenders):
            (label, colour), middle = _BARS[name], position - 0.4 + (index + 0.5) * height
            ratios = speedups(runs, name)
            median = statistics.median(ratios)
            whiskers = [[median - min(ratios)], [max(ratios) - median]]
            speed.bar_label(speed.barh(middle, median, height, xerr=whiskers, color=colour), [f" {median:.2f}"], size=8)
            share = measure(runs, name, "peak_bytes") / measure(runs, "eager", "peak_bytes")
            legend[label] = memory.barh(middle, share, height, color=colour)
            memory.bar_label(legend[label], [f" {share:.2f}"], size=8)
    speed.set_yticks(range(len(models)), labels, size=8)
    speed.invert_yaxis()
    for axes, title in (
        (speed, "speed over eager (more is better)"),
        (memory, "peak memory over eager (less is better)"),
    ):
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xlabel=title, xmargin=0.1)
    figure.suptitle(f"{device}, {models[0][0]['dtype']}")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(_BARS), frameon=False)
    with rc_context({"svg.hashsalt": "fusedact", "svg.fonttype": "none"}):  # the same rows give the same bytes
        figure.savefig(path, metadata={"Date": None})
