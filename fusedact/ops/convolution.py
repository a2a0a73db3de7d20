"""The convolutions, plain and transposed, along one to three axes. Dynamo traces all but the layouts and gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusedact import compat
from fusedact.errors import ArgumentTypeError, ArgumentValueError
from fusedact.ir import Epilogue
from fusedact.ir.layout import Layout, channels_last_order, is_dense, suggests_channels_last
from fusedact.ops.base import Problem, Shape
from fusedact.ops.convolution_geometry import ConvolutionGeometry, is_by_side, parse
from fusedact.ops.layer import FactorGradients, Layer, Shaped

_AXIS_NAMES = {1: ("length", "k"), 2: ("height, width", "kh, kw"), 3: ("depth, height, width", "kd, kh, kw")}
_ONLY_INTEGERS = frozenset([int]).issuperset


class ConvolutionKind:
    """One of the public functions. With a geometry, it makes an op."""

    operands, factors, integers, has_products = Layer.operands, Layer.factors, Layer.integers, True

    def __init__(self, name: str, spatial_dims: int, *, transposed: bool = False, depthwise: bool = False) -> None:
        self.name, self.spatial_dims, self.transposed, self.depthwise = name, spatial_dims, transposed, depthwise
        # The arguments that follow `bias` in PyTorch's function, in its order.
        self.defaults: Mapping[str, int] = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
        if transposed:
            self.defaults = {"stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}

    def of(self, *arguments: object, **named: object) -> Convolution:
        """From the arguments that `defaults` lists."""
        if is_dynamo_compiling() or named or not all(map(_is_safe_key, arguments)):
            return _parse(self, *arguments, **named)
        return _cached_parse(self, *arguments)

    def of_pytorch(self, *arguments: object, **named: object) -> Convolution:
        """`of`, without the paddings that PyTorch refuses: one for each side, and "same" with a stride."""
        op = self.of(*arguments, **named)
        padding = (dict(zip(self.defaults, arguments)) | named).get("padding")
        if is_by_side(padding) or (op.geometry.pads_to_same and set(op.geometry.stride) != {1}):
            raise ArgumentValueError(
                f"PyTorch's {self.name} does not take the padding {padding!r} at the stride {op.geometry.stride}"
            )
        return op

    def from_attributes(self, attributes: Sequence[int]) -> Convolution:
        items, axes = iter(attributes), range(self.spatial_dims)
        geometry = ConvolutionGeometry(
            stride=tuple(next(items) for _ in axes),
            sides=tuple((next(items), next(items)) for _ in axes),
            dilation=tuple(next(items) for _ in axes),
            groups=next(items),
            output_padding=tuple(next(items, 0) for _ in axes),
        )
        return Convolution(self, geometry, self.name, self.spatial_dims)


def _is_safe_key(value: object) -> bool:
    """To a cache, 2.0 and 2 are the same."""
    return type(value) is int or type(value) is str or (type(value) is tuple and _ONLY_INTEGERS(map(type, value)))


def _parse(kind: ConvolutionKind, *arguments: object, **named: object) -> Convolution:
    given = {**kind.defaults, **dict(zip(kind.defaults, arguments)), **named}
    padding = given["padding"]
    if kind.transposed and (isinstance(padding, str) or is_by_side(padding)):
        raise ArgumentTypeError(f"{kind.name}: padding must be one integer, or one for each axis, got {padding!r}")
    return Convolution(kind, parse(given, kind.spatial_dims), kind.name, kind.spatial_dims)


_cached_parse = lru_cache(256)(_parse)


@dataclass(frozen=True)
class Convolution(Layer):
    """A transposed convolution's weight is (in, out / groups, *kernel)."""

    kind: ConvolutionKind
    geometry: ConvolutionGeometry
    name: str = field()
    spatial_dims: int = field()

    precision_flag = "conv"

    @property
    def attributes(self) -> list[int]:
        """The keys of stored tuning caches hold this order."""
        stride, sides, dilation, groups, output_padding = self.geometry
        zeros = [zeros for axis in sides for zeros in axis]
        return [*stride, *zeros, *dilation, groups, *(output_padding if self.kind.transposed else ())]

    def group_count(self, input: Sequence[int]) -> int:
        return input[-3] if self.kind.depthwise else self.geometry.groups

    def channels(self, *factors: Shaped) -> int:
        _, weight = factors
        return weight.shape[1] * self.geometry.groups if self.kind.transposed else weight.shape[0]

    def product_shape(self, *factors: Shape) -> Shape:
        input, weight = factors
        self._check_arguments(input, weight)
        self._check_channels(input, weight)
        batch = input[: -1 - self.spatial_dims]
        if self.kind.transposed:
            return (*batch, weight[1] * self.geometry.groups, *self._enlarged_sizes(input, weight))
        return (*batch, weight[0], *self._reduced_sizes(input, weight))

    def _mismatch(self, input: Shape, weight: Shape, cause: str) -> ArgumentValueError:
        return ArgumentValueError(f"{self.name}: input {tuple(input)} and weight {tuple(weight)} do not fit: {cause}")

    def _check_arguments(self, input: Shape, weight: Shape) -> None:
        axes, stride, dilation = self.spatial_dims, self.geometry.stride, self.geometry.dilation
        if len(input) not in (axes + 1, axes + 2) or len(weight) != axes + 2:
            sizes, taps = _AXIS_NAMES[axes]
            channels = "channels, out / groups" if self.kind.transposed else "out, channels / groups"
            raise self._mismatch(input, weight, f"they must be ([batch,] channels, {sizes}) and ({channels}, {taps})")
        groups = self.group_count(input)
        if min(*stride, *dilation, groups) < 1:
            cause = f"stride {stride}, dilation {dilation} and groups {groups} must be positive"
            raise self._mismatch(input, weight, cause)
        if any([size == 0 for size in (*weight, *input[-axes:])]):  # noqa: C419
            raise self._mismatch(input, weight, "only the batch may be empty")

    def _check_channels(self, input: Shape, weight: Shape) -> None:
        channels, groups = input[-1 - self.spatial_dims], self.group_count(input)
        if self.kind.depthwise and (weight[1] != 1 or weight[0] % channels != 0):
            raise self._mismatch(input, weight, f"the weight must be ({channels} channels * multiplier, 1, kh, kw)")
        taken, out = (weight[0], weight[1] * groups) if self.kind.transposed else (weight[1] * groups, weight[0])
        if channels % groups != 0 or out % groups != 0:
            cause = f"{groups} groups must divide {channels} input and {out} output channels"
            raise self._mismatch(input, weight, cause)
        if channels != taken:
            raise self._mismatch(input, weight, f"in {groups} groups the weight takes {taken} channels, not {channels}")

    def _reduced_sizes(self, input: Shape, weight: Shape) -> list[int]:
        sizes, extents = input[-self.spatial_dims :], self.geometry.extents(weight)
        padded = [size + before + after for size, (before, after) in zip(sizes, self.geometry.padding(input, weight))]
        if any([extent > size for extent, size in zip(extents, padded)]):  # noqa: C419
            cause = f"the dilated kernel {tuple(extents)} is larger than the padded input {tuple(padded)}"
            raise self._mismatch(input, weight, cause)
        return [(size - extent) // stride + 1 for size, extent, stride in zip(padded, extents, self.geometry.stride)]

    def _enlarged_sizes(self, input: Shape, weight: Shape) -> list[int]:
        stride, sides, dilation, _, output_padding = self.geometry
        if any([extra >= max(step, gap) for extra, step, gap in zip(output_padding, stride, dilation)]):  # noqa: C419
            cause = f"output_padding {output_padding} must be less than stride {stride} or dilation {dilation}"
            raise self._mismatch(input, weight, f"{cause} on each axis")
        axes = zip(input[-self.spatial_dims :], stride, self.geometry.extents(weight), sides, output_padding)
        sizes = [(size - 1) * step + extent - sum(cropped) + extra for size, step, extent, cropped, extra in axes]
        if any([size < 1 for size in sizes]):  # noqa: C419
            raise self._mismatch(input, weight, f"the padding crops the output to the size {tuple(sizes)}")
        return sizes

    def is_channels_last(self, device: torch.device, input: Layout, weight: Layout) -> bool:
        """Whether PyTorch convolves these in that format. Only some of its kernels do, so it is asked which runs."""
        if not any(map(suggests_channels_last, self._as_images(input, weight))):
            return False
        stride, _, dilation, _, output_padding = self.geometry
        padding, rest = self.geometry.symmetric_padding(input.shape, weight.shape)
        groups = self.group_count(input.shape)
        input, weight = self._as_images(input if rest is None else _padded(input, rest), weight)
        if not suggests_channels_last(input) and not suggests_channels_last(weight):
            return False
        if self.spatial_dims == 1:
            stride, padding, dilation = (1, *stride), [0, *padding], (1, *dilation)
            output_padding = (0, *output_padding)
        arguments = stride, padding, dilation, self.kind.transposed, output_padding, groups
        return compat.convolves_in_channels_last(input.hollow(device), weight.hollow(device), *arguments)

    def _as_images(self, input: Layout, weight: Layout) -> tuple[Layout, Layout]:
        """As PyTorch's kernels get them: in a batch, and a sequence made contiguous and then an image with one row."""
        input = _unsqueezed(input, 0) if len(input.shape) < len(weight.shape) else input
        if self.spatial_dims > 1:
            return input, weight
        input = input if is_dense(input, range(3)) else Layout.dense(input.shape, input.dtype)
        return _unsqueezed(input, 2), _unsqueezed(weight, 2)

    def product_layout(self, epilogue: Epilogue, device: torch.device, *factors: Layout) -> Layout:
        input, weight = factors
        shape, axes = self.product_shape(input.shape, weight.shape), self.spatial_dims
        # Where both formats are the same memory, eager's pointwise ops give their result the contiguous strides.
        pointwise = any(stage.name != self.bias for stage in epilogue.stages)
        is_either = shape[-1 - axes] == 1 or all(size == 1 for size in shape[-axes:])
        if (pointwise and is_either) or not self.is_channels_last(device, input, weight):
            return Layout.dense(shape, input.dtype)
        return Layout.dense(shape, input.dtype, channels_last_order(len(shape), channel=len(shape) - 1 - axes))

    def product(self, *factors: Shaped) -> Callable[..., Tensor]:
        input, weight = factors
        if self.kind.transposed:
            return self._transposed_product(weight.shape)
        padding, rest = self.geometry.symmetric_padding(input.shape, weight.shape)
        stride, dilation, groups = self.geometry.stride, self.geometry.dilation, self.group_count(input.shape)
        convolve = (F.conv1d, F.conv2d, F.conv3d)[self.spatial_dims - 1]
        if self.geometry.pads_to_same and max(stride) > 1 and not is_dynamo_compiling() and compat.is_jit_tracing():
            padding, rest = [0] * self.spatial_dims, self.geometry.traced_padding(input.shape, weight.shape)
        overruns = self.geometry.overruns(weight.shape, padding)
        if rest is None and not overruns:
            return lambda x, w, bias: convolve(x, w, bias, stride, padding, dilation, groups)

        def prepared(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
            x = x if rest is None else F.pad(x, rest)
            if x.is_cpu and overruns:
                return convolve(self._sampled(x), w, bias, groups=groups)
            return convolve(x, w, bias, stride, padding, dilation, groups)

        return prepared

    def _transposed_product(self, weight: Sequence[int]) -> Callable[..., Tensor]:
        convolve = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[self.spatial_dims - 1]
        stride, sides, dilation, groups, output_padding = self.geometry
        padding = [zeros for zeros, _ in sides]
        if not self.geometry.overruns(weight, padding):
            return lambda x, w, bias: convolve(x, w, bias, stride, padding, output_padding, groups, dilation)

        def prepared(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
            if not x.is_cpu:
                return convolve(x, w, bias, stride, padding, output_padding, groups, dilation)
            # A filter of ones spreads the pixels out, and needs no gradient.
            z, channels = convolve(x, w, groups=groups), self.channels(x, w)
            z = convolve(z, z.new_ones(channels, 1, *w.shape[2:]), None, stride, 0, output_padding, channels)
            return z if bias is None else z + self.aligned(bias)

        return prepared

    def _sampled(self, images: Tensor) -> Tensor:
        """The pixels that a 1x1 filter touches, in the same memory format."""
        leading = [1] * (images.dim() - self.spatial_dims)
        sampled = images[tuple([slice(None, None, step) for step in (*leading, *self.geometry.stride)])]
        channels_last = images.dim() == 4 and images.stride(1) == 1
        return sampled.clone(memory_format=torch.channels_last) if channels_last else sampled

    def scaled(self, weight: Tensor, scale: Tensor) -> Tensor:
        if not self.kind.transposed:
            return super().scaled(weight, scale)
        groups = self.geometry.groups
        for_each_input = scale.reshape(groups, -1).repeat_interleave(weight.shape[0] // groups, dim=0)
        return weight * for_each_input.view(*weight.shape[:2], *[1] * self.spatial_dims)

    def factor_gradients(self, problem: Problem) -> FactorGradients:
        input, weight = problem.factors
        return partial(self._gradients, input, weight)

    def _gradients(
        self, x: Layout, w: Layout, dz: Tensor, input: Tensor | None, weight: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        wants_input, wants_weight = weight is not None, input is not None
        if not wants_input and not wants_weight:
            return None, None
        # Of a factor that was not saved, PyTorch reads only the shape and memory format.
        padding, rest = self.geometry.symmetric_padding(x.shape, w.shape)
        if input is None:
            input = (x.like() if rest is None else _padded(x, rest)).empty(dz.device)
        elif rest is not None:
            input = F.pad(input, rest)
        weight = w.like().empty(dz.device) if weight is None else weight
        unbatched = len(x.shape) < len(w.shape)
        if unbatched:
            dz, input = dz[None], input[None]

        backward, groups, transposed = (
            torch.ops.aten.convolution_backward,
            self.group_count(x.shape),
            self.kind.transposed,
        )
        apart = wants_weight and dz.is_cpu and self.geometry.overruns(w.shape, padding)
        stride, _, dilation, _, output_padding = self.geometry
        mask = [wants_input, wants_weight and not apart, False]
        arguments = stride, padding, dilation, transposed, output_padding, groups
        d_input, d_weight, _ = backward(dz, input, weight, None, *arguments, mask)
        if apart:
            sampled = (self._sampled(dz), input) if transposed else (dz, self._sampled(input))
            ones, zeros = [1] * self.spatial_dims, [0] * self.spatial_dims
            unstrided = ones, zeros, ones, transposed, zeros, groups
            _, d_weight, _ = backward(*sampled, weight, None, *unstrided, [False, True, False])
        if wants_input:
            d_input = d_input if rest is None else F.pad(d_input, [-side for side in rest])
            d_input = d_input[0] if unbatched else d_input
        return d_input if wants_input else None, d_weight if wants_weight else None

    def is_depthwise(self, problem: Problem) -> bool:
        """Whether each filter reads one of several channels of an image or a sequence."""
        input, weight = problem.factors
        is_planar = self.spatial_dims <= 2 and not self.kind.transposed
        return is_planar and weight.shape[1] == 1 and self.group_count(input.shape) > 1

    def arithmetic(self, problem: Problem) -> tuple[str, float]:
        input, weight = problem.factors
        depth: float = math.prod(weight.shape[1:])
        if self.is_depthwise(problem):
            return "depthwise", depth
        if self.kind.transposed:  # each element of the input meets one row of the weight, and spreads over the output
            read, written = (math.prod(layout.shape[-1 - self.spatial_dims :]) for layout in (input, problem.result))
            depth *= read / written
        is_1x1 = math.prod(weight.shape[2:]) == 1 and self.geometry.groups == 1
        return "1x1 convolution" if is_1x1 else "convolution", depth


def _padded(images: Layout, zeros: Sequence[int]) -> Layout:
    """The layout of `F.pad(images, zeros)`."""
    shape = list(images.shape)
    for axis in range(len(zeros) // 2):
        shape[-1 - axis] += zeros[2 * axis] + zeros[2 * axis + 1]
    keeps_format = len(shape) in (4, 5) and suggests_channels_last(images)
    return Layout.dense(shape, images.dtype, channels_last_order(len(shape)) if keeps_format else None)


def _unsqueezed(layout: Layout, dim: int) -> Layout:
    shape, strides = layout.shape, layout.strides
    stride = shape[dim] * strides[dim]
    return layout._replace(shape=(*shape[:dim], 1, *shape[dim:]), strides=(*strides[:dim], stride, *strides[dim:]))


CONV1D, CONV2D, CONV3D = (ConvolutionKind(f"conv{axes}d", axes) for axes in (1, 2, 3))
CONV_TRANSPOSE1D, CONV_TRANSPOSE2D, CONV_TRANSPOSE3D = (
    ConvolutionKind(f"conv_transpose{axes}d", axes, transposed=True) for axes in (1, 2, 3)
)
DEPTHWISE_CONV2D = ConvolutionKind("depthwise_conv2d", 2, depthwise=True)
TORCH_CONVOLUTIONS = {
    kind.name: kind for kind in (CONV1D, CONV2D, CONV3D, CONV_TRANSPOSE1D, CONV_TRANSPOSE2D, CONV_TRANSPOSE3D)
}
