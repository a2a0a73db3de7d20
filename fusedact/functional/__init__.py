"""The fused ops. Each layer computes

    output_scale * activation(scale * op(input, weight) + bias + residual) + output_residual

The tensors after the weight take any shape that broadcasts to the output, and the two scales may also be numbers.
`activation` is None, a name, an `Activation` or an elementwise module or function.
"""

from fusedact.functional.blocks import gated_activation, gated_mlp, mlp
from fusedact.functional.convolutions import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    depthwise_conv2d,
)
from fusedact.functional.layers import apply_activation, bias_activation, linear, matmul
from fusedact.functional.lora import lora_linear
from fusedact.functional.losses import linear_cross_entropy
from fusedact.functional.norms import batch_norm, group_norm, rms_norm

__all__ = [
    "apply_activation",
    "batch_norm",
    "bias_activation",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "depthwise_conv2d",
    "gated_activation",
    "gated_mlp",
    "group_norm",
    "linear",
    "linear_cross_entropy",
    "lora_linear",
    "matmul",
    "mlp",
    "rms_norm",
]
