"""What follows a product, as a list of stages. Each stage is declared once, and every route derives from the list."""

from fusedact.ir.sequence import PRODUCT, RESULT, Epilogue, Values
from fusedact.ir.stage import Factor, Needs, Operand, Saved, Stage
from fusedact.ir.stages import LINEAR, Activate, Add, Scale

__all__ = [
    "LINEAR",
    "PRODUCT",
    "RESULT",
    "Activate",
    "Add",
    "Epilogue",
    "Factor",
    "Needs",
    "Operand",
    "Saved",
    "Scale",
    "Stage",
    "Values",
]
