"""The call that replaces a layer with adapters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedact.dispatch import dispatch
from fusedact.ops.lora import LORA_DOWN, LORA_LINEAR, LORA_UPDATE
from fusedact.policy.chains import too_small_to_adapt
from fusedact.policy.routing import autocast_dtype
from fusedact.rewrite.patterns.chains import Chain
from fusedact.rewrite.patterns.layers import LayerNode
from fusedact.rewrite.patterns.parts import Draft, Operands, is_dense
from fusedact.rewrite.patterns.step import Attempt, Step, StepValues, compute_dtype

LORA_OPS = {op.name: op for op in (LORA_LINEAR, LORA_UPDATE, LORA_DOWN)}


class _Weights(NamedTuple):
    """One adapter in one call, with its matrices as `nn.Linear` holds them."""

    a: Tensor
    b: Tensor
    bias: Tensor | None
    scaling: float


class LoraStep(Step):
    def __init__(self, chain: Chain) -> None:
        super().__init__(chain)
        self._op, self._middle = LORA_OPS[chain.op], chain.middle
        self._is_overwritten = bool(chain.edits)
        self._base = chain.layers[0] if "weight" in chain.operands else None
        thin = chain.layers[self._base is not None :]
        self._adapters, self._lora_b = list(zip(thin[::2], thin[1::2])), self.names.index("lora_b 0")
        self._multipliers, self._divisors = self._numbers("mul"), self._numbers("div")

    def _numbers(self, operation: str) -> list[list[str]]:
        """For each adapter, the names of the numbers with which this operation scales it."""
        names = [name for name in self.names if name.startswith(f"{operation} ")]
        return [[name for name in names if name.endswith(f" {index}")] for index in range(len(self._adapters))]

    def worthwhile(self, values: StepValues) -> Sequence[Attempt]:
        input, b = values[0], values[self._lora_b]
        reason = too_small_to_adapt(input, max(b.shape, default=0) if is_dense(b) else 0)
        return self.decline(reason) if reason else self._attempts

    def draft(self, operands: Operands) -> Draft | None:
        input, base = operands["input"], operands.get("base")
        if self._base is not None:
            dtype, weight = compute_dtype(input), _matrix(self._base, input, operands["weight"], operands["bias"])
            if weight is None:
                return None
            operands["weight"] = weight
        elif is_dense(base) and base.is_contiguous():  # the sum lies as the base's result does
            dtype = base.dtype
        else:
            return None
        adapters = [each for index in range(len(self._adapters)) if (each := self._weights(operands, index))]
        if len(adapters) < len(self._adapters) or not _casts_agree(operands, adapters, dtype):
            return None
        operands["adapters"] = adapters
        draft = Draft(operands, dtype, dtype, dtype, input.dim())
        if self._middle is None:
            return draft
        is_uniform = is_dense(up := operands.get("up", input)) and up.dtype == input.dtype == dtype
        return draft if is_uniform and self._middle.bind(draft) else None

    def _weights(self, operands: Operands, index: int) -> _Weights | None:
        (first, second), input, bias = self._adapters[index], operands["input"], operands[f"lora_bias {index}"]
        a = _matrix(first, input, operands[f"lora_a {index}"], None)
        b = _matrix(second, input, operands[f"lora_b {index}"], bias)
        divisor = math.prod(operands[name] for name in self._divisors[index])
        if a is None or b is None or divisor == 0 or a.shape[0] != b.shape[1]:
            return None
        return _Weights(a, b, bias, math.prod(operands[name] for name in self._multipliers[index]) / divisor)

    def call(self, operands: Operands) -> Tensor:
        adapter = _joined(operands["adapters"])
        operands |= {"lora_a": adapter.a, "lora_b": adapter.b, "lora_bias": adapter.bias, "scaling": adapter.scaling}
        if (dtype := autocast_dtype(operands["input"])) is not None:  # it would narrow these too, in a layer's call
            for name in ("bias", "lora_bias", "lora_input"):
                if (operand := operands.get(name)) is not None and operand.dtype != torch.float64:
                    operands[name] = operand.to(dtype)
        for name in self._op.borrowed if torch.is_grad_enabled() else ():
            # The model's own casts make a copy, which backward may keep in these cases too.
            if name in operands and (self._is_overwritten or operands[name].is_inference()):
                operands[name] = operands[name].clone()
        return dispatch(self._op, operands.get("activation"), tuple(map(operands.get, self._op.operands)))


def _matrix(layer: LayerNode, input: Tensor, weight: object, bias: object) -> Tensor | None:
    """The weight as (out_features, in_features), unless the model's own call might raise."""
    if not (is_dense(weight) and weight.dim() == 2 and layer.accepts(input, weight, bias)):
        return None
    return weight.t() if layer.transposed else weight


def _casts_agree(operands: Operands, adapters: Sequence[_Weights], dtype: torch.dtype) -> bool:
    """Whether the model's casts give the adapters their input without loss, and give the sum the base's `dtype`."""

    def cast(name: str, otherwise: object) -> object:
        target = operands.get(name, otherwise)
        return dtype if target is None else target.dtype if isinstance(target, Tensor) else target

    first, input = adapters[0], operands.get("lora_input", operands["input"])
    if not is_dense(input) or any(_kind(each) != _kind(first) for each in adapters[1:]):
        return False
    read, computed = cast("input_cast", input.dtype), compute_dtype(first.a)
    if read not in (input.dtype, torch.float32) or (read != first.a.dtype and autocast_dtype(input) is None):
        return False
    total = torch.promote_types(dtype, computed)
    if "update_cast" in operands:
        if cast("update_cast", None) != dtype:
            return False
        total = total if len(adapters) > 1 else dtype
    return cast("result_cast", total) == dtype


def _kind(adapter: _Weights) -> tuple[object, ...]:
    return adapter.a.dtype, adapter.b.dtype, adapter.a.shape[1], adapter.b.shape[0]


def _joined(adapters: Sequence[_Weights]) -> _Weights:
    """Adapters that read one tensor are one adapter of their summed rank."""
    if len(adapters) == 1:
        return adapters[0]
    biases = [each.bias * each.scaling for each in adapters if each.bias is not None]
    a, b = torch.cat([each.a for each in adapters]), torch.cat([each.b * each.scaling for each in adapters], dim=1)
    return _Weights(a, b, sum(biases[1:], biases[0]) if biases else None, 1.0)
