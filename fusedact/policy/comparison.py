"""How far one tensor is from another. Everything that compares a result with PyTorch's measures it here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Difference(NamedTuple):
    """A norm hides one wrong element among millions, and one element's error hides a bias in all of them."""

    element: float  # the largest error of any one element
    norm: float  # the norm of all the errors
    expected_element: float  # the largest finite value that was expected
    expected_norm: float

    @property
    def relative_element(self) -> float:
        return _share(self.element, self.expected_element)

    @property
    def relative_norm(self) -> float:
        return _share(self.norm, self.expected_norm)


class Bound(NamedTuple):
    """On the errors of a tensor. `a | b` covers both."""

    element: float = 0.0
    norm: float = 0.0

    def __or__(self, other: Bound) -> Bound:
        return Bound(max(self.element, other.element), max(self.norm, other.norm))

    def excess(self, allowed: Bound) -> str | None:
        """In words, if it is beyond what is allowed."""
        if self.element > allowed.element:
            return f"is off by {self.element:.2g}, and {allowed.element:.2g} is allowed"
        if self.norm > allowed.norm:
            return f"is off by {self.norm:.2g} in norm, and {allowed.norm:.2g} is allowed"
        return None


def difference(got: Tensor, expected: Tensor, *, ignore: Tensor | None = None, rtol: float = 0.0) -> Difference:
    """NaN equals NaN and an infinity equals itself. Both are infinitely far from anything else, as is another shape.

    The elements where `ignore` is true do not count. Each error is less by `rtol` times the value expected there.
    """
    if got.shape != expected.shape:
        return Difference(math.inf, math.inf, 0.0, 0.0)
    if not expected.numel():
        return Difference(0.0, 0.0, 0.0, 0.0)
    # A GPU's results may fill half its memory, and float32 is enough to measure the error of one in 16 bits.
    narrow = not expected.is_cpu and got.is_floating_point() and got.itemsize < 4
    wide = torch.promote_types(expected.dtype, torch.float32 if narrow else torch.float64)
    got, expected = got.detach().to(expected.device, wide), expected.detach().to(wide)

    magnitudes = expected.abs().nan_to_num_(nan=0, posinf=0)
    errors = (got - expected).abs().nan_to_num_(nan=math.inf, posinf=math.inf)
    errors.masked_fill_((got == expected) | (got.isnan() & expected.isnan()), 0)
    if rtol:
        errors.sub_(magnitudes, alpha=rtol).clamp_(min=0)
    if ignore is not None:
        errors.masked_fill_(ignore, 0)
        magnitudes.masked_fill_(ignore, 0)
    return Difference(*torch.stack([errors.max(), errors.norm(), magnitudes.max(), magnitudes.norm()]).tolist())


def relative_error(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """In norm, for the worst of the tensors. Outside an activation's domain, both need only not be finite."""
    pairs = zip(got, expected, strict=True)
    return max(difference(a, b, ignore=~(a.isfinite() | b.isfinite())).relative_norm for a, b in pairs)


def _share(error: float, whole: float) -> float:
    return error / max(whole, 1e-30)
