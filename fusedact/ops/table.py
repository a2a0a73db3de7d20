"""Every op by name. The registered ops and the generic tests walk this table."""

from __future__ import annotations

from fusedact.ops.base import Op
from fusedact.ops.block import GATED_MLP, MLP
from fusedact.ops.convolution import DEPTHWISE_CONV2D, TORCH_CONVOLUTIONS, ConvolutionKind
from fusedact.ops.lora import LORA_DOWN, LORA_LINEAR, LORA_UPDATE
from fusedact.ops.loss import CrossEntropy, LinearCrossEntropy
from fusedact.ops.matmul import LINEAR_OP, MATMUL
from fusedact.ops.norm import BatchNorm, GroupNorm
from fusedact.ops.pointwise import APPLY_ACTIVATION, BIAS_ACTIVATION, GATED_ACTIVATION
from fusedact.ops.rms_norm import RMSNorm

# An op that has attributes is listed as what makes it from them.
Family = Op | type[Op] | ConvolutionKind

_FAMILIES: list[Family] = [
    LINEAR_OP,
    MATMUL,
    BIAS_ACTIVATION,
    APPLY_ACTIVATION,
    GATED_ACTIVATION,
    *TORCH_CONVOLUTIONS.values(),
    DEPTHWISE_CONV2D,
    MLP,
    GATED_MLP,
    CrossEntropy,
    LinearCrossEntropy,
    LORA_LINEAR,
    LORA_UPDATE,
    LORA_DOWN,
    BatchNorm,
    GroupNorm,
    RMSNorm,
]
OPS = {family.name: family for family in _FAMILIES}
