"""Compile the benchmark's GPU shapes for a card that need not be there, and tabulate what would be launched."""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

import fusedact
from benchmarks.tables import markdown_table
from fusedact.backends.triton import candidates as triton
from fusedact.bench import shapes
from fusedact.bench.accuracy import on_the_triton_route
from fusedact.bench.case import Case
from fusedact.language import TRITON_VERSION
from fusedact.ops.base import Problem
from fusedact.policy.device import describe
from fusedact.testing import compiled_for
from fusedact.testing.offline import CompiledLaunch
from fusedact.triton_kernels.common.launch import Gpu
from fusedact.triton_kernels.common.tiling import RULES, Choice

HEADER = [
    "shape",
    "auto",
    "MB moved",
    "kernel",
    "tile",
    "warps",
    "stages",
    "registers",
    "spills",
    "shared KiB",
    "loads",
    "waves",
    "epilogue",
]
LOADS = {
    "TMA": "UTMALDG",
    "16": r"LDG.*\.128",
    "8": r"LDG.*\.64",
    "4": r"LDG(STS)?\.E(\.CONSTANT)?$",
    "2": r"LDG\.E\.U16",
}


class Entry(NamedTuple):
    case: Case
    training: bool = False
    choice: Choice = RULES  # a kernel that the rules would not pick


def entries() -> Iterator[Entry]:
    """Every shape in inference, and some in training too."""
    layers, blocks, media = shapes.layers(gpu=True), shapes.blocks(gpu=True), shapes.media(gpu=True)
    norms = shapes.norms(gpu=True)
    trained = {case.name for case in (*shapes.sample(gpu=True), *blocks, *media, *norms)}
    for case in (*layers, *blocks, *shapes.narrow(gpu=True), *shapes.convolutions(gpu=True), *media, *norms):
        yield Entry(case)
        if case.name in trained:
            yield Entry(case, training=True)

    def named(model: str, cases: list[Case]) -> Case:
        return next(case for case in cases if case.name.startswith(model))

    yield Entry(named("ConvNeXt", layers), choice=Choice("shallow"))
    yield Entry(named("BERT", layers), choice=Choice("pingpong"))
    yield Entry(named("GPT-2", blocks), training=True, choice=Choice("pingpong"))
    yield Entry(named("Llama", blocks), choice=Choice("pingpong"))


def launches_of(entry: Entry, target: str) -> tuple[list[CompiledLaunch], str, Problem, Gpu]:
    """The launches on the Triton route, the route that "auto" would take, the call as it was planned, and the GPU."""
    (case, training, choice), tensors = entry, {}
    for name, shape in case.shapes.items():
        memory_format = torch.channels_last if case.channels_last and len(shape) == 4 else torch.contiguous_format
        tensors[name] = torch.empty(
            shape, dtype=torch.bfloat16, device="meta", memory_format=memory_format, requires_grad=training
        )
    with compiled_for(target) as launches:
        with on_the_triton_route(choice), fusedact.record() as calls:
            y = case.fused(**tensors)
            if training:
                y.backward(torch.empty_like(y))
        problem, gpu = calls[0].problem, describe(y.device)
        assert problem is not None and isinstance(gpu, Gpu)
        auto = fusedact.should_fuse(int(training), case.activation, problem).route
    return launches, auto, problem, gpu


def constants(launch: CompiledLaunch) -> dict[str, int]:
    source = launch.kernel.src
    return {source.fn.arg_names[path[0]]: value for path, value in source.constants.items() if len(path) == 1}


def waves(launch: CompiledLaunch, gpu: Gpu) -> float:
    """The grid over the blocks that the card holds at once, as registers, shared memory and threads allow."""
    threads = 32 * launch.kernel.metadata.num_warps
    resident = min(
        65536 // (launch.registers * threads), gpu.shared_memory // max(launch.shared_memory, 1), 2048 // threads
    )
    return math.prod(launch.grid) / (max(resident, 1) * gpu.multiprocessors)


def rows(entry: Entry, target: str) -> Iterator[list[object]]:
    (case, training, choice), (launches, auto, problem, gpu) = entry, launches_of(entry, target)
    moved = problem.op.work(problem).bytes
    for index, launch in enumerate(launches):
        blocks, metadata = (
            {key: value for key, value in constants(launch).items() if key.startswith("BLOCK_")},
            launch.kernel.metadata,
        )
        if launch.kernel.name == "matmul_pingpong":  # it reads its tile from its descriptors
            tiling, *_ = triton.kernel(problem, gpu, choice).tilings
            blocks = {"BLOCK_M": tiling.m, "BLOCK_N": tiling.n, "BLOCK_K": tiling.k}
        epilogue = ""
        if index == 0 and not training and case.op == "linear" and len(launches) == 1 and choice == RULES:
            plain = launches_of(Entry(replace(case, activation="linear")), target)[0][0]
            elements = blocks["BLOCK_M"] * blocks["BLOCK_N"] / (32 * metadata.num_warps)
            epilogue = f"{(launch.count('.') - plain.count('.')) / elements:.1f}"
        label = (
            f"{case.name}, {case.activation}" + ", training" * training + f", as {choice.kernel}" * (choice != RULES)
        )
        yield [
            *([label, auto, f"{moved / 1e6:.0f}"] if index == 0 else [""] * 3),
            launch.kernel.name + " (serialised)" * launch.serialised,
            "x".join(map(str, blocks.values())),
            metadata.num_warps,
            metadata.num_stages,
            launch.registers,
            launch.spills,
            round(launch.shared_memory / 1024),
            " ".join(f"{launch.count(pattern)}x{name}" for name, pattern in LOADS.items() if launch.count(pattern)),
            f"{waves(launch, gpu):.1f}",
            epilogue,
        ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernel_report", description=__doc__)
    parser.add_argument("--target", default="sm_90", choices=["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"])
    target = parser.parse_args().target
    table = [row for entry in entries() for row in rows(entry, target)]
    print(f"# Kernel report: {target}, bfloat16\n")
    print(f"Printed by `python -m benchmarks.kernel_report` with Triton {TRITON_VERSION}. Nothing here was run.")
    print("[Performance](../performance.md#the-kernel-report) explains the columns.\n")
    print(markdown_table(HEADER, table), end="")


if __name__ == "__main__":
    main()
