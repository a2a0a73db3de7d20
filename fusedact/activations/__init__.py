"""Every activation, declared once: its Triton functions, its PyTorch functions and what backward needs."""

from fusedact.activations import gates, gelu, piecewise, powers, rectifiers, trigonometric  # noqa: F401 (the table)
from fusedact.activations.custom import register_activation
from fusedact.activations.definition import TABLE, Definition
from fusedact.activations.lookup import Activation, ActivationLike, activation, bind, resolve

__all__ = [
    "TABLE",
    "Activation",
    "ActivationLike",
    "Definition",
    "activation",
    "bind",
    "register_activation",
    "resolve",
]
