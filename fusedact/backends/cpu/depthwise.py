"""A depthwise 2-D convolution with one filter for each channel, and both of its gradients. Lanes are channels.

A task takes a band of rows in one vector of channels. It copies the band with its padding, and slides a strip of pixels
over the copy. Backward copies dy, so that each of its vectors serves both gradients, and the input is read once.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from fusedact.backends.cpu.code import FLOAT, Cell, Var
from fusedact.backends.cpu.launch import CPU, Launch, Number, Task, new_scratch
from fusedact.backends.cpu.memory import Pointer
from fusedact.backends.cpu.pointwise import plan_total
from fusedact.backends.cpu.target import Target, host
from fusedact.backends.problem import VendorKernel, VendorProblem
from fusedact.ir.layout import Layout, channels_last_order, conform
from fusedact.ops.layer import FactorGradients
from fusedact.triton_kernels.common.launch import cdiv

_BAND_BYTES = 2**17
_TASK_PIXELS = 512  # a task takes several small images, which share its copy of the filters and its partial sums
_WIDEST_FILTER = 9  # a row of it is unrolled
_CACHE_LINE = 64


class Window(NamedTuple):
    """In a row, tap k of the target's pixel t meets the copy's pixel (t * up + k * step + shift) / down, if whole."""

    taps: int
    up: int
    down: int
    step: int
    shift: int


class Sizes(NamedTuple):
    """The source is x and the target y, or in backward dy and dx."""

    batch: Number
    channels: Number
    source: tuple[Number, Number]
    target: tuple[Number, Number]
    copy: tuple[Number, Number]
    zeros: tuple[Number, Number]  # above the source and to its left
    filter_height: Number
    row_shift: Number  # as `Window.shift`, for the rows
    images: Number  # in a task
    band: Number  # the target's rows in a task
    bands: Number
    vectors: Number


def _strip(target: Target) -> int:
    """So many pixels' sums, inputs and window about fill the registers."""
    return target.registers // 4


class _Band:
    """Some whole rows of an image, as a vector of channels for each pixel.

    A contiguous image has them only after it is transposed into `stage`. In channels_last, `stage` is None.
    """

    def __init__(
        self, tensor: Pointer, sizes: Sizes, plane: tuple, image: Var, channel: Var, top: Var, stage: Pointer | None
    ) -> None:
        (height, self._width), self._stage = plane, stage
        self._lanes, self._area, self._channels = tensor.code.target.lanes, height * self._width, sizes.channels
        if stage is None:
            self._start = tensor + ((image * self._area + top * self._width) * sizes.channels + channel)
        else:
            self._start = tensor + ((image * sizes.channels + channel) * self._area + top * self._width)

    def at(self, row: Var, column: Var) -> Pointer:
        if self._stage is not None:
            return self._stage + (row * self._width + column) * self._lanes
        pixel = self._start + (row * self._width + column) * self._channels
        (pixel + _CACHE_LINE // pixel.dtype.itemsize).prefetch()  # the next task's, which the hardware does not foresee
        return pixel

    def read(self, rows: Var) -> None:
        if self._stage is not None:
            _transpose(self._start, self._area, self._stage, rows * self._width, inward=True)

    def write(self, rows: Var) -> None:
        if self._stage is not None:
            _transpose(self._start, self._area, self._stage, rows * self._width, inward=False)


def _transpose(planes: Pointer, area: Var, stage: Pointer, pixels: Var, *, inward: bool) -> None:
    """Between a run of pixels in each of a vector of planes, and a vector for each pixel."""
    code, lanes = planes.code, planes.code.target.lanes
    whole = pixels - pixels % lanes
    for first in code.range(0, whole, lanes):
        outside, inside = [(planes + first).opaque()], [(stage + first * lanes).opaque()]
        for _ in range(lanes - 1):
            outside.append(outside[-1] + area)
            inside.append(inside[-1] + lanes)
        sources, targets = (outside, inside) if inward else (inside, outside)
        for place, vector in zip(targets, _transposed([each.load(lanes) for each in sources])):
            place.store(vector)
    for pixel in code.range(whole, pixels):
        for lane in code.range(0, lanes):
            in_plane, in_stage = planes + (area * lane + pixel), stage + (pixel * lanes + lane)
            source, target = (in_plane, in_stage) if inward else (in_stage, in_plane)
            target.store(source.load())


def _transposed(rows: list[Var]) -> list[Var]:
    """Each round swaps the blocks that are off the diagonal, at half the size of the round before."""
    lanes = size = len(rows)
    while size := size // 2:
        upper = [lanes + i - size if i & size else i for i in range(lanes)]
        lower = [pick + size for pick in upper]
        rows = [rows[i & ~size].shuffle(rows[i | size], lower if i & size else upper) for i in range(lanes)]
    return rows


class _Tile:
    """A task's place in the tensors, and its scratch memory."""

    def __init__(self, task: Task, sizes: Sizes, filters: Pointer, window: Window, channels_last: bool) -> None:
        self.code, self.sizes, self.window = task.code, sizes, window
        self.lanes = lanes = self.code.target.lanes
        self.zero, self.taps = self.code.constant(0.0, FLOAT, lanes), sizes.filter_height * window.taps
        self.part = task.number // sizes.vectors
        self.channel = (task.number % sizes.vectors * lanes).at_most(sizes.channels - lanes)  # the last two may overlap
        self.top = self.part % sizes.bands * sizes.band
        self.rows = (sizes.target[0] - self.top).at_most(sizes.band)
        self.filters, self.sums = task.scratch, task.scratch + self.taps * lanes
        self.copy = self.sums + self.taps * lanes
        self.stage = None if channels_last else self.copy + sizes.copy[0] * sizes.copy[1] * lanes
        for tap in self.code.range(0, self.taps):
            (self.filters + tap * lanes).store((filters + (tap * sizes.channels + self.channel)).load(lanes))
            (self.sums + tap * lanes).store(self.zero)

    def images(self, source: Pointer) -> Iterator[Var]:
        """Each of the task's images, once its band of the source has been copied."""
        code, sizes, lanes = self.code, self.sizes, self.lanes
        (height, width), (rows, columns), (above, left) = sizes.source, sizes.copy, sizes.zeros
        origin = self.top * self.window.up // self.window.down - above
        top = origin.at_least(0).at_most(height)
        bottom = (origin + rows).at_least(top).at_most(height)
        first = self.part // sizes.bands * sizes.images
        for image in code.range(first, (first + sizes.images).at_most(sizes.batch)):
            band = _Band(source, sizes, sizes.source, image, self.channel, top, self.stage)
            band.read(bottom - top)
            for row in code.range(origin, origin + rows):
                line = self.copy + (row - origin) * columns * lanes
                right = ((row >= top) & (row < bottom)).select((width + left).at_most(columns), left)
                for column in code.range(left, right):
                    (line + column * lanes).store(band.at(row - top, column - left).load(lanes))
                for start, stop in (0, left), (right, columns):
                    for column in code.range(start, stop):
                        (line + column * lanes).store(self.zero)
            yield image

    def band(self, target: Pointer, image: Var) -> _Band:
        return _Band(target, self.sizes, self.sizes.target, image, self.channel, self.top, self.stage)

    def strips(self) -> Iterator[tuple[Var, Var, list[Var]]]:
        """Each one's row, first column and columns. Those past the row's end repeat its last."""
        strip, width = _strip(self.code.target), self.sizes.target[1]
        for row in self.code.range(0, self.rows):
            for left in self.code.range(0, width, strip):
                yield row, left, [(left + pixel).at_most(width - 1) for pixel in range(strip)]

    def slide(self, row: Var, left: Var, start: Var, inputs: list[Var] | None = None) -> list[Var]:
        """A strip of the target. With the `inputs` under it, this also adds to the filters' gradients."""
        code, lanes, (taps, up, down, step, shift) = self.code, self.lanes, self.window
        totals, position = [Cell(start) for _ in range(_strip(code.target))], row * up + self.sizes.row_shift
        for i in code.range(position % down, self.sizes.filter_height, down):
            line = self.copy + ((position + i * step) // down * self.sizes.copy[1] + left * up // down) * lanes
            loaded: dict[int, Var] = {}
            for j in range(taps):
                tap = (i * taps + j) * lanes
                weight, gradient = (self.filters + tap).load(lanes), (self.sums + tap).load(lanes)
                for pixel, total in enumerate(totals):
                    column, misses = divmod(pixel * up + j * step + shift, down)
                    if misses:
                        continue
                    if column not in loaded:
                        loaded[column] = (line + column * lanes).load(lanes)
                    total.set(loaded[column].call("fma", weight, total.get()))
                    gradient = loaded[column].call("fma", inputs[pixel], gradient) if inputs else gradient
                if inputs:
                    (self.sums + tap).store(gradient)
        return [total.get() for total in totals]


def _store(band: _Band, row: Var, columns: list[Var], values: list[Var]) -> None:
    for column, value in reversed(list(zip(columns, values))):  # the row's last pixel overwrites those past it
        band.at(row, column).store(value)


def depthwise_kernel(
    task: Task,
    sizes: Sizes,
    x: Pointer,
    filters: Pointer,
    bias: Pointer | None,
    y: Pointer,
    *,
    window: Window,
    channels_last: bool,
) -> None:
    tile = _Tile(task, sizes, filters, window, channels_last)
    start = tile.zero if bias is None else (bias + tile.channel).load(tile.lanes)
    for image in tile.images(x):
        band = tile.band(y, image)
        for row, left, columns in tile.strips():
            _store(band, row, columns, tile.slide(row, left, start))
        band.write(tile.rows)


def depthwise_gradients_kernel(
    task: Task,
    sizes: Sizes,
    dy: Pointer,
    filters: Pointer,
    x: Pointer,
    dx: Pointer,
    partials: Pointer,
    *,
    window: Window,
    channels_last: bool,
) -> None:
    tile = _Tile(task, sizes, filters, window, channels_last)
    for image in tile.images(dy):
        read, written = tile.band(x, image), tile.band(dx, image)  # in the stage, each strip of dx replaces that of x
        read.read(tile.rows)
        for row, left, columns in tile.strips():
            inputs = [read.at(row, column).load(tile.lanes) for column in columns]
            inputs = [(left + pixel < sizes.target[1]).select(each, tile.zero) for pixel, each in enumerate(inputs)]
            _store(written, row, columns, tile.slide(row, left, tile.zero, inputs))
        written.write(tile.rows)
    for tap in tile.code.range(0, tile.taps):
        place = partials + ((tile.part * tile.taps + tap) * sizes.channels + tile.channel)
        place.store((tile.sums + tap * tile.lanes).load(tile.lanes))


def can_run(product: VendorProblem) -> bool:
    geometry, (channels, *filter) = product.geometry, product.weight.shape
    if geometry is None or len(filter) != 3 or geometry.groups != channels or product.input.shape[1] != channels:
        return False
    is_plain = tuple(geometry.stride) in ((1, 1), (2, 2)) and set(geometry.dilation) == {1}
    return is_plain and channels >= host().lanes and filter[-1] <= _WIDEST_FILTER


def _plan(product: VendorProblem, channels_last: bool, *, backward: bool) -> tuple[Launch, int]:
    """The launch, and how many tasks share each vector of channels."""
    assert product.geometry is not None
    (stride, _), padding, filter = product.geometry.stride, product.geometry.padding, product.weight.shape[2:]
    source, target = (product.output, product.input) if backward else (product.input, product.output)
    (batch, channels, height, width), lanes, strip = target.shape, host().lanes, _strip(host())
    if backward:
        up, down, zeros = 1, stride, [cdiv(max(0, size - 1 - pad), stride) for size, pad in zip(filter, padding)]
        shifts = reach = [pad + count * stride for pad, count in zip(padding, zeros)]
    else:
        up, down, zeros = stride, 1, list(padding)
        shifts, reach = [0, 0], [size - 1 for size in filter]
    columns = ((cdiv(width, strip) * strip - 1) * up + reach[1]) // down + 1
    band = max(_BAND_BYTES // (max(columns, width) * lanes * 4), filter[0], up) // up
    band = cdiv(cdiv(height, cdiv(height, band)), down) * down
    rows, images = ((band - 1) * up + reach[0]) // down + 1, min(batch, max(1, _TASK_PIXELS // (height * width)))
    sizes = Sizes(
        batch,
        channels,
        source=(source.shape[2], source.shape[3]),
        target=(height, width),
        copy=(rows, columns),
        zeros=(zeros[0], zeros[1]),
        filter_height=filter[0],
        row_shift=shifts[0],
        images=images,
        band=band,
        bands=cdiv(height, band),
        vectors=cdiv(channels, lanes),
    )
    parts, stage = cdiv(batch, images) * sizes.bands, 0 if channels_last else max(rows * source.shape[3], band * width)
    launch = Launch(
        depthwise_gradients_kernel if backward else depthwise_kernel,
        sizes,
        tasks=parts * sizes.vectors,
        elements=product.multiply_adds // 4,
        writes=2 if backward else 1,
        scratch=(2 * product.depth + rows * columns + stage) * lanes,
        window=Window(filter[1], up, down, -1 if backward else 1, shifts[1]),
        channels_last=channels_last,
    )
    return launch, parts


def _dense(channels_last: bool, *layouts: Layout) -> list[Layout]:
    order = channels_last_order(4) if channels_last else None
    return [Layout.dense(layout.shape, layout.dtype, order) for layout in layouts]


def _by_tap(weight: Tensor) -> Tensor:
    return weight.flatten(1).T.contiguous()


def forward(product: VendorProblem, channels_last: bool) -> VendorKernel:
    launch, _ = _plan(product, channels_last, backward=False)
    input, output = _dense(channels_last, product.input, product.output)

    def run(x: Tensor, weight: Tensor, bias: Tensor | None, _residual: None) -> Tensor:
        y = output.empty(CPU)
        launch(conform(x, input), _by_tap(weight), None if bias is None else bias.contiguous(), y)
        return y

    return VendorKernel(run, "depthwise vector kernel")


def gradients(product: VendorProblem, channels_last: bool) -> FactorGradients:
    """For a backward that needs both."""
    launch, parts = _plan(product, channels_last, backward=True)
    input, output, weight = _dense(channels_last, product.input, product.output, product.weight)
    total = plan_total(parts, Layout.dense(weight.shape, weight.dtype, (2, 3, 1, 0)))

    def run(dy: Tensor, x: Tensor | None, w: Tensor | None) -> tuple[Tensor, Tensor]:
        assert x is not None and w is not None
        dx, partials = input.empty(CPU), new_scratch(parts * weight.numel)
        launch(conform(dy, output), _by_tap(w), conform(x, input), dx, partials)
        return dx, conform(total(partials), weight)

    return run
