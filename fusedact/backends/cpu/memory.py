"""A kernel's loads and stores, and its walk along a row."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from fusedact.backends.cpu.code import BOOL, DOUBLE, FLOAT, HALF, INT16, INT32, INT64, Var, type_name

_KINDS = {
    torch.float64: DOUBLE,
    torch.float32: FLOAT,
    torch.float16: HALF,
    torch.bfloat16: INT16,
    torch.int64: INT64,
}


class Pointer:
    """Elements of one dtype. Those of 16 bits are read as float32, and rounded when they are written.

    A vector's lanes lie `stride` apart, or else side by side. Lanes outside `mask` are not touched, and read as zero.
    """

    def __init__(self, address: Var, dtype: torch.dtype) -> None:
        self.code, self.dtype, self._address, self._kind = address.code, dtype, address, _KINDS[dtype]

    def __add__(self, offset: Var | int) -> Pointer:
        offset = offset if isinstance(offset, Var) else self.code.constant(offset, INT64)
        address = self.code.emit("ptr", offset.lanes, f"getelementptr {self._kind}, {self._address}, {offset}")
        return Pointer(address, self.dtype)

    def load(self, lanes: int = 0, mask: Var | None = None, stride: Var | None = None) -> Var:
        type = type_name(self._kind, lanes)
        if mask is None and stride is None:
            x = self.code.emit(self._kind, lanes, f"load {type}, {self._address}, align 1")
        else:
            name, place = "load" if stride is None else "gather", self._place(lanes, mask, stride)
            x = self.code.emit(self._kind, lanes, f"call {type} @llvm.masked.{name}({place}, {type} zeroinitializer)")
        if self.dtype == torch.bfloat16:
            return (x.cast("zext", INT32) << 16).cast("bitcast", FLOAT)
        return x.to(FLOAT) if self.dtype == torch.float16 else x

    def store(self, x: Var, mask: Var | None = None, stride: Var | None = None) -> None:
        if self.dtype.itemsize < 4:  # no instruction goes there from float64
            x = x.to(FLOAT)
        x = _to_bfloat16(x) if self.dtype == torch.bfloat16 else x.to(self._kind)
        if mask is None and stride is None:
            self.code.do(f"store {x}, {self._address}, align 1")
        else:
            name = "store" if stride is None else "scatter"
            self.code.do(f"call void @llvm.masked.{name}({x}, {self._place(x.lanes, mask, stride)})")

    def opaque(self) -> Pointer:
        """The same address, which LLVM cannot trace back. Its search among a loop's many addresses is slow."""
        return Pointer(self.code.emit("ptr", 0, f"freeze {self._address}"), self.dtype)

    def prefetch(self) -> None:
        """Into the second cache. The address need not be valid."""
        self.code.do(f"call void @llvm.prefetch({self._address}, i32 0, i32 2, i32 1)")

    def _place(self, lanes: int, mask: Var | None, stride: Var | None) -> str:
        at = self if stride is None else self + stride.splat(lanes) * self.code.vector(range(lanes), INT64)
        mask = self.code.constant(1, BOOL, lanes) if mask is None else mask
        return f"{at._address.type} align {self.dtype.itemsize} {at._address.name}, {mask}"  # noqa: SLF001


def _to_bfloat16(x: Var) -> Var:
    """To the nearest, with ties to even."""
    bits = x.cast("bitcast", INT32)
    return x.is_nan.select(0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).cast("trunc", INT16)


class Piece(NamedTuple):
    """One vector of a row, of which `left` elements remain."""

    position: Var
    left: Var
    lanes: int

    @property
    def columns(self) -> Var:
        return self._numbered + self.position.cast("trunc", INT32).splat(self.lanes)

    def masks(self) -> Iterator[Var | None]:
        """Two branches: None for a whole vector, and a mask for a row's end. So no code depends on the row's length."""
        for is_whole in self.left.code.either(self.left >= self.lanes):
            yield None if is_whole else self._is_inside

    def where(self, x: Var, past_the_end: float) -> Var:
        return self._is_inside.select(x, past_the_end)

    @property
    def _numbered(self) -> Var:
        return self.left.code.vector(range(self.lanes), INT32)

    @property
    def _is_inside(self) -> Var:
        return self._numbered < self.left.at_most(self.lanes).cast("trunc", INT32).splat(self.lanes)


def pieces(start: Var | int, stop: Var, lanes: int) -> Iterator[Piece]:
    for position in stop.code.range(start, stop, lanes):
        yield Piece(position, stop - position, lanes)
