"""A 1x1 convolution as MKL's matmuls, which read the operands where they lie.

PyTorch gives it to oneDNN, which reorders the weight in every call, and NCHW images on their way in and out.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedact.library import onednn
from fusedact.triton_kernels.layout import Layout

_LARGEST_EAGER_MATMUL = 20480  # elements of a single image, up to which eager does the same


class Matmuls(NamedTuple):
    """One product over all pixels in channels_last, and otherwise one for each image."""

    channels_last: bool

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None, _residual: None = None) -> Tensor:
        if self.channels_last:
            return F.linear(input.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)
        batch, _, height, width = input.shape
        factors = weight.flatten(1).expand(batch, -1, -1), input.flatten(2)
        output = torch.bmm(*factors) if bias is None else torch.baddbmm(bias.unsqueeze(1), *factors)
        return output.view(batch, -1, height, width)

    def input_gradient(self, dz: Tensor, weight: Tensor) -> Tensor:
        return self.forward(dz, weight.transpose(0, 1), None)

    def weight_gradient(self, dz: Tensor, input: Tensor) -> Tensor:
        outer, inner = dz.size(1), input.size(1)
        if self.channels_last:
            gradient = dz.permute(0, 2, 3, 1).flatten(0, 2).mT @ input.permute(0, 2, 3, 1).flatten(0, 2)
            return gradient.view(outer, 1, 1, inner).permute(0, 3, 1, 2)  # eager's strides, which DDP expects
        gradient = dz.new_empty(outer, inner).addbmm_(dz.flatten(2), input.flatten(2).mT, beta=0)
        return gradient.view(outer, inner, 1, 1)


def matmuls(input: Layout, weight: Layout, output: Layout, training: bool) -> Matmuls | None:
    """For a 1x1 filter without stride, padding or groups, where they are the faster. Measured on an EPYC with AVX2."""
    if input.dtype != torch.float32 or not onednn.is_level_with_mkl() or len(input.shape) != 4:
        return None
    batch, plane = input.shape[0], input.shape[2] * input.shape[3]
    if input.numel == 0 or (batch == 1 and input.numel <= _LARGEST_EAGER_MATMUL):
        return None
    # In training the gain must also repay a Function's Python, which takes about 0.3 ms between such kernels.
    if all(x.axes((0, 2, 3, 1)) == ((x.numel, 1),) for x in (input, output)):
        # More pixels repay oneDNN's reordering, though later for a shallow filter and for its slow weight gradient.
        if training:
            wins = batch * plane <= 2048 and weight.numel >= 2**17
        else:
            wins = batch * plane <= (2048 if weight.shape[1] <= 256 else 1024)
        return Matmuls(channels_last=True) if wins else None
    if all(x.axes(range(4)) == ((x.numel, 1),) for x in (input, output)):
        # MKL packs the weight again for each image.
        if training:
            wins = weight.numel <= 128 * plane and weight.numel * batch * plane >= 2**24
        else:
            wins = batch == 1 or weight.numel <= 1024 * plane
        return Matmuls(channels_last=False) if wins else None
    return None
