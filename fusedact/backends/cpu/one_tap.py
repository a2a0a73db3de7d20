"""A 1x1 convolution of contiguous images, and its gradients, with vectors along the pixels.

oneDNN reorders such images on their way in and out, which takes as long as the arithmetic. These kernels read and write
them where they lie. A tile past the end of an axis repeats the axis's last index, so only the pixels need masks.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from fusedact.backends.cpu.code import FLOAT, Cell, Var
from fusedact.backends.cpu.launch import CPU, Launch, Number, Task, new_scratch
from fusedact.backends.cpu.memory import Piece, Pointer, pieces
from fusedact.backends.cpu.pointwise import plan_total
from fusedact.backends.cpu.target import Target, host
from fusedact.backends.problem import VendorKernel, VendorProblem
from fusedact.ir.layout import Layout, conform
from fusedact.ops.layer import FactorGradients, each_gradient
from fusedact.triton_kernels.common.launch import cdiv

_ROWS = 6  # of a tile. With `_columns`, its sums and operands fill the registers
_PACKED_FLOATS = 2**15  # of a task's copy of the input, which stays in the second cache
_MOST_PANELS = 16  # which gives the prefetcher a page of each plane
_ELEMENT_COST = 16  # in multiply-adds, for the choice of threads
_SUMMED_PIXELS = 1024  # in one partial sum of the weight's gradient
_TASK_CHANNELS = 96  # so many planes of those pixels, of both operands, stay in the second cache


def _columns(target: Target) -> int:
    return target.registers // 8


def _clamped(first: Var, count: int, size: Var) -> list[Var]:
    return [(first + index).at_most(size - 1) for index in range(count)]


class Images(NamedTuple):
    batch: Number
    inputs: Number  # channels
    outputs: Number
    area: Number

    def plane(self, image: Var, channel: Var | int, channels: Var) -> Var:
        return (image * channels + channel) * self.area


def one_tap_kernel(task: Task, numbers: tuple, x: Pointer, weight: Pointer, bias: Pointer | None, y: Pointer) -> None:
    """The batch's vectors of pixels are numbered in order. A task packs some panels, each one tile wide."""
    images, panels, (by_output, by_input) = numbers
    code, lanes, columns = task.code, task.code.target.lanes, _columns(task.code.target)
    per_image = (images.area + (lanes - 1)) // lanes
    vectors, first = images.batch * per_image, task.number * panels * columns
    stop = (first + panels * columns).at_most(vectors)

    def located(start: Var) -> list[tuple[Var, Piece]]:
        """The image and the pixels of each vector in a panel."""
        places = [(each // per_image, each % per_image * lanes) for each in _clamped(start, columns, vectors)]
        return [(image, Piece(pixel, images.area - pixel, lanes)) for image, pixel in places]

    def packed(start: Var, channel: Var, column: int) -> Pointer:
        return task.scratch + (((start - first) * images.inputs + channel * columns + column) * lanes)

    for start in code.range(first, stop, columns):
        panel = located(start)
        for channel in code.range(0, images.inputs):
            for column, (image, piece) in enumerate(panel):
                source = x + (images.plane(image, channel, images.inputs) + piece.position)
                for mask in piece.masks():
                    packed(start, channel, column).store(source.load(lanes, mask))

    for top in code.range(0, images.outputs, _ROWS):
        rows = _clamped(top, _ROWS, images.outputs)
        filters = [weight + row * by_output for row in rows]
        for start in code.range(first, stop, columns):
            initial = [code.constant(0.0, FLOAT) if bias is None else (bias + row).load() for row in rows]
            sums = [[Cell(each.splat(lanes)) for _ in range(columns)] for each in initial]
            for channel in code.range(0, images.inputs):
                pixels = [packed(start, channel, column).load(lanes) for column in range(columns)]
                for filter, cells in zip(filters, sums):
                    _accumulate((filter + channel * by_input).load().splat(lanes), pixels, cells)
            for column, (image, piece) in enumerate(located(start)):
                for mask in piece.masks():
                    for row, cells in zip(rows, sums):
                        target = y + (images.plane(image, row, images.outputs) + piece.position)
                        target.store(cells[column].get(), mask)


def _accumulate(factor: Var, others: list[Var], cells: list[Cell]) -> None:
    for other, cell in zip(others, cells):
        cell.set(factor.call("fma", other, cell.get()))


class Parts(NamedTuple):
    """Each partial sum of the weight's gradient is over a band of pixels in some images."""

    images: Number
    band: Number
    bands: Number
    channels: Number  # in a task, of either operand
    input_blocks: Number
    output_blocks: Number


def one_tap_weight_kernel(task: Task, numbers: tuple[Images, Parts], dy: Pointer, x: Pointer, sums: Pointer) -> None:
    (images, parts), code, number = numbers, task.code, task.number
    lanes, columns = code.target.lanes, _columns(code.target)
    number, left = number // parts.input_blocks, number % parts.input_blocks * parts.channels
    part, top = number // parts.output_blocks, number % parts.output_blocks * parts.channels
    first_image, first_pixel = part // parts.bands * parts.images, part % parts.bands * parts.band
    for first_output in code.range(top, (top + parts.channels).at_most(images.outputs), columns):
        for first_input in code.range(left, (left + parts.channels).at_most(images.inputs), _ROWS):
            outputs = _clamped(first_output, columns, images.outputs)
            inputs = _clamped(first_input, _ROWS, images.inputs)
            totals = [[Cell(code.constant(0.0, FLOAT, lanes)) for _ in outputs] for _ in inputs]
            for image in code.range(first_image, (first_image + parts.images).at_most(images.batch)):
                of_dy = [dy + images.plane(image, each, images.outputs) for each in outputs]
                of_x = [x + images.plane(image, each, images.inputs) for each in inputs]
                for piece in pieces(first_pixel, (first_pixel + parts.band).at_most(images.area), lanes):
                    for mask in piece.masks():
                        gradients = [(plane + piece.position).load(lanes, mask) for plane in of_dy]
                        for plane, cells in zip(of_x, totals):
                            _accumulate((plane + piece.position).load(lanes, mask), gradients, cells)
            for input, cells in zip(inputs, totals):
                for output, cell in zip(outputs, cells):
                    (sums + ((part * images.outputs + output) * images.inputs + input)).store(cell.get().reduce("fadd"))


def _contiguous(layout: Layout) -> Layout:
    return Layout.dense(layout.shape, layout.dtype)


def _images(source: Layout, target: Layout) -> Images:
    batch, inputs, *sizes = source.shape
    return Images(batch, inputs, target.shape[1], math.prod(sizes))


def _plan(source: Layout, target: Layout, *, transposed: bool) -> Callable[..., Tensor]:
    """From the source, the weight and a bias to the target. The input's gradient reads the weight `transposed`."""
    images, lanes, columns = _images(source, target), host().lanes, _columns(host())
    source, target = _contiguous(source), _contiguous(target)
    panel = images.inputs * columns * lanes
    panels = max(1, min(_MOST_PANELS, _PACKED_FLOATS // panel))
    launch = Launch(
        one_tap_kernel,
        (images, panels, (1, images.outputs) if transposed else (images.inputs, 1)),
        tasks=cdiv(images.batch * cdiv(images.area, lanes), panels * columns),
        elements=source.numel * images.outputs // _ELEMENT_COST,
        writes=1,
        scratch=panels * panel,
    )

    def run(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = target.empty(CPU)
        launch(conform(x, source), weight.contiguous(), None if bias is None else bias.contiguous(), y)
        return y

    return run


def _plan_weight_gradient(product: VendorProblem) -> Callable[[Tensor, Tensor], Tensor]:
    images, lanes = _images(product.input, product.output), host().lanes
    input, output, weight = map(_contiguous, (product.input, product.output, product.weight))
    bands, groups = cdiv(images.area, _SUMMED_PIXELS), cdiv(images.batch, cdiv(_SUMMED_PIXELS, images.area))
    band, together = cdiv(images.area, bands * lanes) * lanes, cdiv(images.batch, groups)
    blocks = cdiv(images.inputs, _TASK_CHANNELS), cdiv(images.outputs, _TASK_CHANNELS)
    parts = Parts(together, band, cdiv(images.area, band), _TASK_CHANNELS, *blocks)
    count = cdiv(images.batch, together) * parts.bands
    tasks, total = count * math.prod(blocks), plan_total(count, weight)
    elements = product.multiply_adds // _ELEMENT_COST
    launch = Launch(one_tap_weight_kernel, (images, parts), tasks=tasks, elements=elements, writes=1)

    def run(dy: Tensor, x: Tensor) -> Tensor:
        partials = new_scratch(count * weight.numel)
        launch(conform(dy, output), conform(x, input), partials)
        return total(partials)

    return run


def forward(product: VendorProblem) -> VendorKernel:
    run = _plan(product.input, product.output, transposed=False)
    return VendorKernel(lambda x, weight, bias, _: run(x, weight, bias), "1x1 vector kernel")


def gradients(product: VendorProblem) -> FactorGradients:
    return each_gradient(_plan(product.output, product.input, transposed=True), _plan_weight_gradient(product))
