"""Matmul and convolution with bias and activation fused in, forward and backward."""

from typing import TYPE_CHECKING

from fusedact import autograd, nn, testing
from fusedact.activations import Activation, activation, register_activation
from fusedact.functional import (
    apply_activation,
    batch_norm,
    bias_activation,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    depthwise_conv2d,
    gated_activation,
    gated_mlp,
    group_norm,
    linear,
    linear_cross_entropy,
    lora_linear,
    matmul,
    mlp,
    rms_norm,
)
from fusedact.gradients import get_fused_bias_gradient, get_fused_dy_activation
from fusedact.policy.decision import Decision, should_fuse
from fusedact.policy.options import Call, options, record
from fusedact.tuning import tune
from fusedact.version import __version__

if TYPE_CHECKING:
    from fusedact.comparing import Comparison, compare
    from fusedact.rewrite import Report, explain, fuse, unfuse
else:

    def __getattr__(name: str) -> object:
        """Import the rewriter on first use, so that a program that only calls the ops never depends on it."""
        if name in ("Comparison", "compare"):
            from fusedact import comparing

            return getattr(comparing, name)
        if name not in ("Report", "explain", "fuse", "unfuse"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from fusedact import rewrite

        return getattr(rewrite, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__} - {"TYPE_CHECKING"})


__all__ = [
    "Activation",
    "Call",
    "Comparison",
    "Decision",
    "Report",
    "__version__",
    "activation",
    "apply_activation",
    "autograd",
    "batch_norm",
    "bias_activation",
    "compare",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "depthwise_conv2d",
    "explain",
    "fuse",
    "gated_activation",
    "gated_mlp",
    "get_fused_bias_gradient",
    "get_fused_dy_activation",
    "group_norm",
    "linear",
    "linear_cross_entropy",
    "lora_linear",
    "matmul",
    "mlp",
    "nn",
    "options",
    "record",
    "register_activation",
    "rms_norm",
    "should_fuse",
    "testing",
    "tune",
    "unfuse",
]
