"""The `torch.autograd.Function` classes behind the ops.

The functions in `fusedact` apply them with a plan that they cache. Their names are what `grad_fn` and profiles show.
"""

from fusedact.autograd.block import FusedBlockFunction, GatedActivationFunction
from fusedact.autograd.layer import FusedLayerFunction

__all__ = ["FusedBlockFunction", "FusedLayerFunction", "GatedActivationFunction"]
