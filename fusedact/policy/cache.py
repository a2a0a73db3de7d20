"""The tuning cache: the winners that `tune` measured, in one JSON file in the user's cache folder.

    {"format": 3, "machines": {device and versions: {bucketed problem: winner}}}

A winner has the fields of `Name`, of which any but "route" may be null. Format 1 has only "route" and "block", and
format 2 lacks "passes" and "frozen_kernel".
"""

from __future__ import annotations

import json
import os
import platform
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

from fusedact.backends.candidate import Name
from fusedact.language import TRITON_VERSION
from fusedact.ops.base import Problem
from fusedact.policy.options import ROUTES, STATE

FORMAT = 3


Machines = dict[str, dict[str, Name]]


class _NewerFormat(ValueError):
    pass


def location() -> Path:
    if folder := os.environ.get("FUSEDACT_CACHE_DIR"):
        return Path(folder).expanduser() / "tuning.json"
    import platformdirs  # late, so that a machine without it can run with a folder of its own

    return platformdirs.user_cache_path("fusedact") / "tuning.json"


_imposed: list[Name] = []


@contextmanager
def imposing(winner: Name) -> Iterator[None]:
    """Treat `winner` as every problem's, which is how checks reach a kernel that the rules would not pick."""
    _imposed.append(winner)
    STATE.epoch += 1
    try:
        yield
    finally:
        _imposed.pop()
        STATE.epoch += 1


def lookup(problem: Problem) -> Name | None:
    if _imposed:
        return _imposed[-1]
    machines = _load(location())
    return machines.get(machine_key(problem.device), {}).get(problem_key(problem)) if machines else None


def store(winners: Mapping[Problem, Name]) -> None:
    """Merge with what is on disk. Many processes may do so at once, and readers never see half a file."""
    path = location()
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        try:
            machines = _read(path)
        except _NewerFormat as error:
            raise RuntimeError(f"Not overwriting the tuning cache {path}: {error}") from None
        except ValueError:
            path.replace(path.with_suffix(".damaged"))
            machines = {}
        for problem, winner in winners.items():
            machines.setdefault(machine_key(problem.device), {})[problem_key(problem)] = winner
        entries = {name: {key: winner._asdict() for key, winner in table.items()} for name, table in machines.items()}
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps({"format": FORMAT, "machines": entries}, indent=1))
        draft.replace(path)
    _load.cache_clear()
    STATE.epoch += 1


def processor_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return torch.cpu.get_capabilities().get("cpu_name") or platform.machine()


def device_name(device: torch.device) -> str:
    """The processor, and on a CPU the settings that decide its speed."""
    if device.type == "cuda":
        return processor_name(device)
    return f"{processor_name(device)} ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"


def machine_key(device: torch.device) -> str:
    return f"{device_name(device)}; torch {torch.__version__}; Triton {TRITON_VERSION}"


def problem_key(problem: Problem) -> str:
    """Weights keep their sizes. The others, which follow the batch, are rounded up to powers of two."""
    op = problem.op
    parts = [op.name + "".join(f" {value}" for value in op.attributes), problem.activation.name]
    for index, (name, layout) in enumerate(zip(op.operands, problem.layouts)):
        if layout:
            exact = index > 0 and name in op.factors and op.autocasts
            sizes = [size if exact or size == 0 else 1 << (size - 1).bit_length() for size in layout.shape]
            flags = " grad" * problem.needs_grad[index] + " unaligned" * (name in op.factors and not layout.vectorizes)
            parts.append(f"{name} {str(layout.dtype).removeprefix('torch.')} {sizes} order {layout.order}{flags}")
    return "; ".join(parts + ["tf32"] * (problem.tf32 and problem.device.type == "cuda"))


@cache
def _load(path: Path) -> Machines:
    try:
        return _read(path)
    except (ValueError, OSError) as error:
        warnings.warn(f"Ignoring the tuning cache {path}: {error}", RuntimeWarning, stacklevel=2)
        return {}


def _read(path: Path) -> Machines:
    if not path.exists():
        return {}
    try:
        document = json.loads(path.read_bytes())
        if document["format"] > FORMAT:
            raise _NewerFormat(f"its format {document['format']} is from a later release of fusedact")
        machines = document["machines"].items()
        return {name: {key: _winner(**entry) for key, entry in table.items()} for name, table in machines}
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except (KeyError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"it does not have the expected structure ({error!r})") from error


def _winner(
    route: str,
    block: list[int] | None,
    kernel: str | None = None,
    second_kernel: str | None = None,
    gradient_kernel: str | None = None,
    passes: str | None = None,
    frozen_kernel: str | None = None,
) -> Name:
    if route not in ROUTES:
        raise ValueError(f"{route!r} is not a route")
    for name in (kernel, second_kernel, gradient_kernel, passes, frozen_kernel):
        if not isinstance(name, str | None):
            raise ValueError(f"{name!r} is not a kernel's name")
    tile = None
    if block is not None:
        rows, cols = map(int, block)
        tile = rows, cols
    return Name(route, kernel, tile, second_kernel, gradient_kernel, passes, frozen_kernel)
