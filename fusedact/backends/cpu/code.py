"""Writes a kernel as LLVM's text. Arithmetic on a `Var` appends an instruction, and computes nothing."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from fusedact.backends.cpu.target import Target

HALF, FLOAT, DOUBLE = _FLOATS = "half", "float", "double"  # from the narrowest on
BOOL, INT16, INT32, INT64 = "i1", "i16", "i32", "i64"


def _operator(
    on_floats: str | None, on_integers: str | None, *, swaps: bool = False, compares: bool = False
) -> Callable[[Var, Var | float], Var]:
    def apply(self: Var, other: Var | float) -> Var:
        a, b = (self.like(other), self) if swaps else (self, self.like(other))
        if a.kind != b.kind:  # as in `dy * (z > 0)`
            a, b = a.to(FLOAT), b.to(FLOAT)
        instruction = on_floats if a.kind in _FLOATS else on_integers
        if instruction is None:
            raise NotImplementedError(f"A vector kernel has no such operator on {a.kind}")
        return self.code.emit(BOOL if compares else a.kind, a.lanes, f"{instruction} {a}, {b.name}")

    return apply


class Var:
    """A scalar if `lanes` is 0, and otherwise a vector. Each operation rounds as IEEE 754 says."""

    def __init__(self, code: Code, name: str, kind: str, lanes: int = 0) -> None:
        self.code, self.name, self.kind, self.lanes = code, name, kind, lanes
        self.type = type_name(kind, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise NotImplementedError("A vector kernel cannot branch on a value")

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", swaps=True)
    __truediv__, __rtruediv__ = _operator("fdiv", None), _operator("fdiv", None, swaps=True)
    __floordiv__, __mod__ = _operator(None, "udiv"), _operator(None, "urem")
    __and__, __or__, __xor__ = _operator(None, "and"), _operator(None, "or"), _operator(None, "xor")
    __lshift__, __rshift__ = _operator(None, "shl"), _operator(None, "ashr")
    __lt__ = _operator("fcmp olt", "icmp slt", compares=True)
    __le__ = _operator("fcmp ole", "icmp sle", compares=True)
    __gt__ = _operator("fcmp ogt", "icmp sgt", compares=True)
    __ge__ = _operator("fcmp oge", "icmp sge", compares=True)
    __eq__ = _operator("fcmp oeq", "icmp eq", compares=True)  # type: ignore[assignment]
    __ne__ = _operator("fcmp une", "icmp ne", compares=True)  # type: ignore[assignment]

    def __neg__(self) -> Var:
        return self.code.emit(self.kind, self.lanes, f"fneg {self}")

    def __invert__(self) -> Var:
        return self ^ self.code.constant(-1, self.kind, self.lanes)

    @property
    def is_nan(self) -> Var:
        return self.code.emit(BOOL, self.lanes, f"fcmp uno {self}, {self.name}")

    def like(self, value: Var | float) -> Var:
        """A number as a constant that can meet this in an operation."""
        if isinstance(value, Var):
            return value
        return self.code.constant(value, FLOAT if self.kind == BOOL else self.kind, self.lanes)

    def cast(self, instruction: str, kind: str) -> Var:
        return self.code.emit(kind, self.lanes, f"{instruction} {self} to {type_name(kind, self.lanes)}")

    def to(self, kind: str) -> Var:
        """The same number in a floating-point type."""
        if kind == self.kind:
            return self
        if self.kind not in _FLOATS:
            return self.cast("uitofp" if self.kind == BOOL else "sitofp", kind)
        return self.cast("fpext" if _FLOATS.index(kind) > _FLOATS.index(self.kind) else "fptrunc", kind)

    def call(self, intrinsic: str, *others: Var | float) -> Var:
        arguments = ", ".join(str(self.like(each)) for each in (self, *others))
        return self.code.emit(self.kind, self.lanes, f"call {self.type} @llvm.{intrinsic}({arguments})")

    def at_most(self, bound: Var | int) -> Var:
        return self.call("smin", bound)

    def at_least(self, bound: Var | int) -> Var:
        return self.call("smax", bound)

    def select(self, a: Var | float, b: Var | float) -> Var:
        model = next((each for each in (a, b) if isinstance(each, Var)), self)
        a, b = model.like(a), model.like(b)
        return self.code.emit(a.kind, a.lanes, f"select {self}, {a}, {b}")

    def splat(self, lanes: int) -> Var:
        one = self.code.emit(self.kind, 1, f"insertelement <1 x {self.kind}> poison, {self}, i32 0")
        return one.shuffle(one, [0] * lanes)

    def shuffle(self, other: Var, picks: list[int]) -> Var:
        """The lanes of these positions in this vector and the other, laid end to end."""
        return self.code.emit(self.kind, len(picks), f"shufflevector {self}, {other}, {self.code.vector(picks, INT32)}")

    def reduce(self, operation: str) -> Var:
        """Across the lanes, in an order that is fixed when the kernel is compiled."""
        flags, start = ("reassoc", f"{self.kind} 0.0, ") if operation == "fadd" else ("", "")
        return self.code.emit(self.kind, 0, f"call {flags} {self.kind} @llvm.vector.reduce.{operation}({start}{self})")


def type_name(kind: str, lanes: int) -> str:
    return f"<{lanes} x {kind}>" if lanes else kind


class Cell:
    """A variable that loops and branches can assign to. LLVM keeps it in registers."""

    def __init__(self, initial: Var) -> None:
        self._model = initial
        self._address = initial.code.emit("ptr", 0, f"alloca {initial.type}", at_entry=True)
        self.set(initial)

    def get(self) -> Var:
        model = self._model
        return model.code.emit(model.kind, model.lanes, f"load {model.type}, {self._address}")

    def set(self, value: Var) -> None:
        value.code.do(f"store {value}, {self._address}")

    def add(self, value: Var) -> None:
        self.set(self.get() + value)


class Code:
    """The function `kernel(begin, end, arguments)`, which is the form that PyTorch's `parallel_for` calls."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.begin, self.end = Var(self, "%begin", INT64), Var(self, "%end", INT64)
        self._entry: list[str] = []
        self._body: list[str] = []
        self._names, self._arguments = itertools.count(), itertools.count()

    def emit(self, kind: str, lanes: int, instruction: str, *, at_entry: bool = False) -> Var:
        name = f"%v{next(self._names)}"
        (self._entry if at_entry else self._body).append(f"{name} = {instruction}")
        return Var(self, name, kind, lanes)

    def do(self, *instructions: str) -> None:
        """For those that have no result."""
        self._body += instructions

    def constant(self, value: float, kind: str, lanes: int = 0) -> Var:
        text = str(value)
        if kind in _FLOATS:  # LLVM wants a double's bits, and for a float those of one that it can hold
            (exact,) = struct.unpack("f", struct.pack("f", value)) if kind == FLOAT else (value,)
            text = "0x" + struct.pack(">d", exact).hex()
        return Var(self, f"splat ({kind} {text})" if lanes else text, kind, lanes)

    def vector(self, integers: Iterable[int], kind: str) -> Var:
        items = [f"{kind} {each}" for each in integers]
        return Var(self, f"<{', '.join(items)}>", kind, len(items))

    def argument(self, kind: str) -> Var:
        """The next one. Each takes eight bytes."""
        address = self.emit("ptr", 0, f"getelementptr i64, ptr %arguments, i64 {next(self._arguments)}")
        return self.emit(kind, 0, f"load {kind}, {address}, align 1")

    def range(self, start: Var | int, stop: Var | int, step: int = 1) -> Iterator[Var]:
        """A loop in the kernel. Python runs its body once."""
        counter, head = Cell(self.begin.like(start)), self._label()
        self.do(f"br label %{head}", f"{head}:")
        index = counter.get()
        with self.when(index < stop, then_to=head):
            yield index
            counter.set(index + step)

    @contextmanager
    def when(self, condition: Var, then_to: str | None = None) -> Iterator[None]:
        body, after = self._label(), self._label()
        self.do(f"br {condition}, label %{body}, label %{after}", f"{body}:")
        yield
        self.do(f"br label %{then_to or after}", f"{after}:")

    def either(self, condition: Var) -> Iterator[bool]:
        """An `if` and its `else`. Python runs the loop's body once for each."""
        taken, not_taken, after = self._label(), self._label(), self._label()
        self.do(f"br {condition}, label %{taken}, label %{not_taken}", f"{taken}:")
        yield True
        self.do(f"br label %{after}", f"{not_taken}:")
        yield False
        self.do(f"br label %{after}", f"{after}:")

    def _label(self) -> str:
        return f"b{next(self._names)}"

    def __str__(self) -> str:
        head = "define void @kernel(i64 %begin, i64 %end, ptr %arguments) nounwind {"
        return "\n".join([head, *self._entry, *self._body, "ret void", "}"])
