"""`compare`: what `fuse` does for the time, the memory and the results of one step of a model."""

from fusedact.comparing.contest import compare
from fusedact.comparing.result import Comparison

__all__ = ["Comparison", "compare"]
