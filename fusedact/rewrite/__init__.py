"""Fuse existing models: trace each module, match chains in its graph, and run them as fused ops."""

from fusedact.rewrite.model import fuse, unfuse
from fusedact.rewrite.report import explain

__all__ = ["explain", "fuse", "unfuse"]
