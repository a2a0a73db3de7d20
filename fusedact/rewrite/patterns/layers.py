"""The layers at which a chain can start, and the names that reports give to them."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.fx import Node
from torch.fx.node import Argument, map_arg

from fusedact.ops.convolution import TORCH_CONVOLUTIONS
from fusedact.ops.layer import Layer
from fusedact.ops.matmul import LINEAR_OP, MATMUL
from fusedact.policy import vector_rules
from fusedact.policy.routing import autocast_dtype
from fusedact.rewrite.capture.operations import arguments, family_name, mutates
from fusedact.rewrite.patterns.nodes import is_weight, norm_arguments, operation, transposed
from fusedact.rewrite.patterns.simplify import transposed_linear


@dataclass
class LayerNode:
    """A linear layer or convolution, or a product with a weight."""

    node: Node
    op: str
    input: Argument
    weight: Argument
    bias: Argument = None
    geometry: tuple[Argument, ...] = ()
    transposed: bool = False  # a linear layer whose weight is (in, out)
    needs_matrices: bool = False  # as `mm` and `addmm` do
    views_input: bool = False  # the model flattens the input with `view`

    @staticmethod
    def at(node: Node) -> LayerNode | None:
        name = operation(node)
        if node.target is transposed_linear:
            input, weight, bias, flatten = node.args
            views_input = str(flatten) == "view"
            return LayerNode(node, "linear", input, weight, bias, transposed=True, views_input=views_input)
        if name == "linear" or name in TORCH_CONVOLUTIONS:
            defaults = {} if name == "linear" else TORCH_CONVOLUTIONS[name].defaults
            given = arguments(node, ("input", "weight", "bias", *defaults))
            geometry = tuple(given.get(*item) for item in defaults.items())
            computed: list[Node] = []
            map_arg(geometry, computed.append)
            if not computed and "out" not in given:
                return LayerNode(node, name, given["input"], given["weight"], given.get("bias"), geometry)
        elif name in ("addmm", "matmul") and not node.kwargs and not mutates(node):
            *_, input, weight = node.args
            is_mm = family_name(node) == "mm"
            if name == "addmm" and len(node.args) == 3 and is_weight(transposed(weight) or weight):
                return LayerNode(node, "linear", input, weight, node.args[0], transposed=True, needs_matrices=True)
            if name == "matmul" and is_weight(transposed(weight)):  # Falcon's `x @ self.weight.T`
                return LayerNode(node, "linear", input, weight, transposed=True, needs_matrices=is_mm)
            if name == "matmul" and is_weight(weight):
                return LayerNode(node, "matmul", input, weight, needs_matrices=is_mm)
        return None

    @property
    def own_kernel_stride(self) -> int | None:
        """If it may be a depthwise or 1x1 convolution of a kind for which a CPU has a kernel of ours."""
        if self.op != "conv2d" or not vector_rules.are_default():
            return None
        *sizes, groups = self.geometry
        strides, paddings, dilations = ({*each} if isinstance(each, tuple | list) else {each} for each in sizes)
        if groups == 1:
            shape = self.weight.meta.get("cpu_shape", ()) if isinstance(self.weight, Node) else ()
            return 1 if shape[2:] == (1, 1) and strides == {1} and paddings == {0} else None
        is_plain = strides in ({1}, {2}) and dilations == {1}
        return (1 if strides == {1} else 2) if is_plain else None

    def accepts(self, input: Tensor, weight: object, bias: object) -> bool:
        """False where the model's own call might raise. The fused ops take more, such as a float32 bias."""
        if not isinstance(weight, Tensor) or ((self.transposed or self.needs_matrices) and weight.dim() != 2):
            return False
        if input.dim() != 2 and (self.needs_matrices or (self.views_input and not input.is_contiguous())):
            return False
        if not isinstance(bias, Tensor):
            return bias is None
        if bias.dtype != weight.dtype and autocast_dtype(input) is None:
            return False
        return bias.dim() == 1 or input.dim() == 2

    @property
    def path(self) -> str:
        """The layer's name under the traced module."""
        return _path(self.node, transposed(self.weight) or self.weight)


def fused_layer(op: str, geometry: tuple[Argument, ...]) -> Layer:
    """The op for a `LayerNode`, or an ArgumentError for a geometry that PyTorch refuses."""
    if op in TORCH_CONVOLUTIONS:
        return TORCH_CONVOLUTIONS[op].of_pytorch(*geometry)
    return MATMUL if op == "matmul" else LINEAR_OP


def path_of(node: Node) -> str:
    """The name, under the traced module, of the layer, norm or child that this node runs."""
    if layer := LayerNode.at(node):
        return layer.path
    return node.meta.get("child") or _path(node, norm_arguments(node).get("weight"))


def _path(node: Node, weight: Argument) -> str:
    scope = node.meta.get("scope") or ("",)
    held = weight.meta.get("path", "") if isinstance(weight, Node) else ""
    return f".{held}".removesuffix(".weight")[1:] if held and not held.startswith("<") else scope[-1]
