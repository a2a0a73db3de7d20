"""Matmul and convolution with bias and activation fused in, forward and backward."""

from fusedact import autograd, nn, testing
from fusedact.activations import Activation, activation, register_activation
from fusedact.functional import (
    apply_activation,
    bias_activation,
    conv2d,
    depthwise_conv2d,
    gated_activation,
    gated_mlp,
    linear,
    matmul,
    mlp,
)
from fusedact.gradients import get_fused_bias_gradient, get_fused_dy_activation
from fusedact.policy.decision import Decision, should_fuse
from fusedact.policy.options import options, record
from fusedact.rewrite import explain, fuse, unfuse
from fusedact.tuning import tune
from fusedact.version import __version__

__all__ = [
    "Activation",
    "Decision",
    "__version__",
    "activation",
    "apply_activation",
    "autograd",
    "bias_activation",
    "conv2d",
    "depthwise_conv2d",
    "explain",
    "fuse",
    "gated_activation",
    "gated_mlp",
    "get_fused_bias_gradient",
    "get_fused_dy_activation",
    "linear",
    "matmul",
    "mlp",
    "nn",
    "options",
    "record",
    "register_activation",
    "should_fuse",
    "testing",
    "tune",
    "unfuse",
]
