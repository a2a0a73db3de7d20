"""Why some code or some child is not traced, where that is, and what its author can do about it."""

from __future__ import annotations

import enum
import os
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import NamedTuple

import torch

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_STDLIB_FOLDER = sysconfig.get_path("stdlib") + os.sep


class Cause(enum.Enum):
    """The kinds of refusal. Each value says what to do."""

    SYNTAX = "Move that statement, or else the layers, into a child module."
    WRITE = "Move the write, or else the layers, into a child module."
    CALL = "Move the call, or else the layers, into a child module."
    FUNCTION = "If it is one of the activations in docs/activations.md, use PyTorch's own in its place."
    READ = "Keep the value in a plain attribute of the module."
    BRANCH = "Move the branch, or else the layers, into a child module."
    IDENTITY = "Move the test, or else the layers, into a child module."
    VALUE = "Move that line, or else the layers, into a child module."
    ORDER = "Do it at the start of the forward, or move the layers into a child module."
    AFTER_HOOK = "Remove the hook, or read the attribute at the start of the forward."
    ERROR = "If the model runs without this error, move that line into a child module."
    LENGTH = "Move the body of the loop into a child module."
    HOOK = "Remove the hook, or register it on a module that holds the whole chain."
    REPLACED = "Restore the module's own call, or wrap a module that holds the whole chain."
    COMPILED = 'Compile it with backend="fusedact".'
    EXCLUDED = "Call fuse again on the whole model, without excluding this module."
    SIZE = "Put the chain into a smaller module."


class Source(NamedTuple):
    """A line of a model's code."""

    file: str
    line: int

    @property
    def is_pythons(self) -> bool:
        """Whether it lies in the standard library, under which the installed packages may lie too."""
        return self.file.startswith(_STDLIB_FOLDER) and "-packages" not in self.file

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Refusal:
    cause: Cause
    what: str  # completes "it ..."
    source: Source | None = None

    @property
    def advice(self) -> str:
        return self.cause.value

    def error(self) -> Untraceable:
        return Untraceable(self.cause, self.what, self.source)

    def __str__(self) -> str:
        return f"it {self.what} ({self.source})" if self.source else f"it {self.what}"


class Untraceable(Exception):
    """Ends the trace of a function that does something which a graph cannot reproduce."""

    def __init__(self, cause: Cause, what: str, source: Source | None = None) -> None:
        self.refusal = Refusal(cause, what, source)
        super().__init__(str(self.refusal))


class TracedGlobals(dict):
    """The base of the namespaces in which traced code runs. It tells the model's frames from the tracer's."""


def is_traced(frame: FrameType) -> bool:
    return isinstance(frame.f_globals, TracedGlobals)


def callers(frame: FrameType | None) -> Iterator[tuple[FrameType, int]]:
    """The traced frames of a stack with their lines, innermost first."""
    while frame is not None:
        if is_traced(frame):
            yield frame, frame.f_lineno
        frame = frame.f_back


def locate(stack: Iterable[tuple[FrameType, int]]) -> Source | None:
    """The first traced line of a stack, innermost first. The model's is preferred to PyTorch's or Python's."""
    found = None
    for frame, line in stack:
        if is_traced(frame):
            source = Source(frame.f_code.co_filename, line)
            if not (source.is_pythons or source.file.startswith(_TORCH_FOLDER)):
                return source
            found = found or source
    return found
