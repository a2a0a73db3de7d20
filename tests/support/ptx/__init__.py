"""Runs the PTX that Triton emits for a GPU, on CPU tensors. README.md says what that can and cannot show.

with executed_for("sm_90") as launches:
    fusedact.linear(x, weight, activation="gelu").sum().backward()
"""

from tests.support.ptx.build import obstacle
from tests.support.ptx.context import Executed, checked, enter_thread, executed_for
from tests.support.ptx.kernel import Fault

__all__ = ["Executed", "Fault", "checked", "enter_thread", "executed_for", "obstacle"]
