"""A kernel's launch. The kernel is a Python function that writes the code of one task."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedact import trust
from fusedact.backends.cpu import compiler
from fusedact.backends.cpu.code import DOUBLE, INT64, Code, Var
from fusedact.backends.cpu.memory import Pointer
from fusedact.backends.cpu.target import Target, host
from fusedact.compat import read_only_address
from fusedact.errors import KernelFailure

CPU = torch.device("cpu")
THREAD_ELEMENTS = 32768  # fewer are not worth a thread, as in ATen

Kernel = Callable[..., None]
Number = Any  # an int or a float while a launch is planned, and a `Var` in its kernel


class Task(NamedTuple):
    code: Code
    number: Var
    scratch: Pointer  # the thread's own floats. A stack frame that large would call a routine on Windows


class Source(NamedTuple):
    """All that decides a kernel's code. No size is part of it."""

    kernel: Kernel
    numbers: Hashable  # in their tuples, with each one's type in its place
    arguments: tuple[torch.dtype | type | None, ...]
    constants: tuple[tuple[str, Hashable], ...]
    target: Target

    def text(self) -> str:
        code = Code(self.target)
        tasks, scratch_floats = code.argument(INT64), code.argument(INT64)
        numbers = _mapped(lambda kind: code.argument(INT64 if kind is int else DOUBLE), self.numbers)
        workers, scratch = code.argument(INT64), Pointer(code.argument("ptr"), torch.float32)
        arguments = [_argument(code, kind) for kind in self.arguments]
        scratch += code.begin * scratch_floats
        for index in code.range(code.begin * tasks // workers, code.end * tasks // workers):
            self.kernel(Task(code, index, scratch), numbers, *arguments, **dict(self.constants))
        return str(code)


def _argument(code: Code, kind: torch.dtype | type | None) -> Pointer | Var | None:
    if isinstance(kind, torch.dtype):
        return Pointer(code.argument("ptr"), kind)
    value = code.argument(DOUBLE)
    return None if kind is None else value


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, tuple):
        return function(tree)
    return getattr(tree, "_make", tuple)([_mapped(function, item) for item in tree])


def _leaves(tree: Any) -> Iterator[float]:
    for item in tree:
        yield from _leaves(item) if isinstance(item, tuple) else [item]


@cache
def compiled(source: Source) -> compiler.Loaded:
    try:
        compiler.parallel_for()
        return compiler.load(source.text(), source.target)
    except Exception as error:  # a broken llvmlite, a symbol that cannot be resolved, memory that may not be executed
        raise KernelFailure(f"llvmlite could not compile {source.kernel.__name__}: {error}") from error


class Launch:
    """`launch(*arguments)` runs `kernel(task, numbers, *arguments, **constants)` for each of `tasks`.

    `numbers` are integers and floats in nested tuples, and reach the kernel as `Var`s. An argument is a tensor, a
    number or None, and the last `writes` are written. `elements` measures the work. Since the tasks do not depend on
    the number of threads, neither does the result.
    """

    def __init__(
        self,
        kernel: Kernel,
        numbers: tuple[Any, ...],
        *,
        tasks: int,
        elements: int,
        writes: int,
        scratch: int = 0,
        **constants: Hashable,
    ) -> None:
        self._source = Source(kernel, _mapped(type, numbers), (), tuple(constants.items()), host())
        fixed = tasks, scratch, *_leaves(numbers)
        self._fixed = struct.pack("".join("q" if isinstance(each, int) else "d" for each in fixed), *fixed)
        self._most_workers = max(1, min(tasks, elements // THREAD_ELEMENTS))
        self._writes, self._scratch = writes, scratch
        self._admitted: dict[Hashable, Callable[..., None]] = {}  # by the arguments' kinds, which a hook can change

    def __call__(self, *arguments: Tensor | float | None) -> None:
        kinds = tuple([x.dtype if isinstance(x, Tensor) else None if x is None else float for x in arguments])
        if run := self._admitted.get(kinds):
            return run(*arguments)
        source = self._source._replace(arguments=kinds)
        name, is_checked = source.kernel.__name__, trust.is_required(trust.VECTOR_KERNELS)
        if is_checked and not trust.admit(name, CPU, lambda: source, lambda: compiled(source).digest):
            return None
        run = self._bound(source)
        if not trust.is_in_trial():
            self._admitted[kinds] = run
        return run(*arguments)

    def _bound(self, source: Source) -> Callable[..., None]:
        """It holds on to the code: of threads that compile one source at once, only the last fills the cache."""
        loaded, parallel_for = compiled(source), compiler.parallel_for()
        fixed, most_workers, floats = self._fixed, self._most_workers, self._scratch
        reads = len(source.arguments) - self._writes
        getters = [_getter(kind, is_written=index >= reads) for index, kind in enumerate(source.arguments)]
        codes = ["Q" if isinstance(kind, torch.dtype) else "d" for kind in source.arguments]
        pack = struct.Struct("qQ" + "".join(codes)).pack

        def run(*arguments: Tensor | float | None) -> None:
            workers = min(most_workers, torch.get_num_threads())
            scratch = new_scratch(workers * floats) if floats else None
            values = [get(argument) for get, argument in zip(getters, arguments)]
            given = pack(workers, 0 if scratch is None else scratch.data_ptr(), *values)
            if parallel_for(0, workers, 1, loaded.address, fixed + given):
                raise RuntimeError("PyTorch could not run a kernel on its threads")

        return run


def new_scratch(floats: int) -> Tensor:
    return torch.empty(floats, dtype=torch.float32, device=CPU)


def _getter(kind: torch.dtype | type | None, is_written: bool) -> Callable[[Any], float]:
    if isinstance(kind, torch.dtype):
        return Tensor.data_ptr if is_written else read_only_address
    return float if kind is float else lambda _: 0.0
