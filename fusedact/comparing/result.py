"""What `compare` returns and prints."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from rich import box
from rich.table import Column, Table


class Cost(NamedTuple):
    """Of one step."""

    seconds: float
    peak_bytes: int  # that the step allocates through PyTorch, beyond what was held before it


@dataclass(frozen=True)
class Comparison:
    """One step of a model, eager and fused, as `compare` measured it.

    Attributes:
        eager: The step's `seconds` and `peak_bytes` without `fuse`.
        fused: The same with it.
        noise: The uncertainty of `speedup`, as a fraction of it.
        output_difference: The largest absolute difference in any tensor that the step returned.
        gradient_difference: The same for the gradients, or None if the step has no backward.
        first_call_seconds: The time that `fuse` and the first fused step took together.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.GELU())
        >>> result = fusedact.compare(model, lambda model: model(torch.ones(4, 8)), seconds=0)
        <BLANKLINE>
        ...
        >>> result.speedup == result.eager.seconds / result.fused.seconds
        True
    """

    eager: Cost
    fused: Cost
    noise: float
    output_difference: float
    gradient_difference: float | None
    first_call_seconds: float

    @property
    def speedup(self) -> float:
        """Eager's time over the fused time, so more than 1 is a gain."""
        return self.eager.seconds / self.fused.seconds

    @property
    def difference(self) -> float:
        """The largest absolute difference in the outputs and the gradients."""
        return max(self.output_difference, self.gradient_difference or 0.0)

    @property
    def verdict(self) -> str:
        """One of "faster", "slower" and "level", which is a difference within the noise."""
        if abs(math.log(self.speedup)) <= math.log1p(self.noise):
            return "level"
        return "faster" if self.speedup > 1 else "slower"

    def __rich__(self) -> Table:
        costs = self.eager, self.fused
        table = Table("", Column("eager", justify="right"), Column("fused", justify="right"), "", box=box.SIMPLE_HEAD)
        speed = f"{self.verdict}: {self.speedup:.2f}x, with {self.noise:.0%} noise"
        table.add_row("time", *(f"{cost.seconds * 1e3:,.2f} ms" for cost in costs), speed)
        table.add_row("peak memory", *(f"{cost.peak_bytes / 2**20:,.1f} MiB" for cost in costs), self._saving())
        table.add_row("outputs", "", f"{self.output_difference:.1e}", "largest difference")
        if self.gradient_difference is not None:
            table.add_row("gradients", "", f"{self.gradient_difference:.1e}", "largest difference")
        table.add_row("first call", "", f"{self.first_call_seconds:.2f} s", "with fuse itself")
        return table

    def _saving(self) -> str:
        saved = round(1 - self.fused.peak_bytes / self.eager.peak_bytes, 2) if self.eager.peak_bytes else 0
        if not saved:
            return "level"
        return f"{saved:.0%} less" if saved > 0 else f"{-saved:.0%} more"
