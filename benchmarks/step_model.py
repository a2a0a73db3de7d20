"""A model of each fine-tuning step on an H100, which needs no GPU. Nothing here is measured.

The step runs at its real size on meta tensors, through fusedact's own plans. Each PyTorch op and each Triton launch is
charged for its arithmetic and for the bytes of its tensors, and each storage counts until it is freed. The weights are
bfloat16, and the optimizer is a fused AdamW. The L2 cache, partial waves, workspaces, the allocator's fragmentation and
the time of the model's own Python are left out.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import re
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import fusedact
from benchmarks import cases
from benchmarks.tables import markdown_table
from fusedact.bench.models import ModelCase
from fusedact.ir.layout import Layout
from fusedact.rewrite.capture import facts
from fusedact.triton_kernels.common.launch import Launch

META, DTYPE = torch.device("meta"), torch.bfloat16

# What good kernels are assumed to reach in a second, of the datasheet's 989e12 FLOPs and 3.35e12 bytes.
MATMUL_FLOPS, ATTENTION_FLOPS, BANDWIDTH = 650e12, 400e12, 3.0e12
KERNEL_GAP, HOST_LAUNCH, HOST_VIEW = 4e-6, 8e-6, 2e-6  # in seconds
UNVECTORIZED = 1.5  # how much longer PyTorch's pointwise kernels take on operands of different layouts or dtypes
ADAMW_PASSES = 7  # it reads a weight, its gradient and two moments, and writes three of them

HEADING = """# Fine-tuning steps on an H100: a model

**These figures are modelled, not measured.** `python -m benchmarks.step_model` prints this page, and its `--help` gives
the assumptions. A pair of figures is `fuse` and then eager. A peak includes the weights and the optimizer's state.
"""

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_WRITE_ONLY = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "zero_", "fill_", "nll_loss_backward"}
_GATHERS = {"embedding", "index", "index_select", "gather", "nll_loss_forward"}
_MATMULS = {"mm": 0, "bmm": 0, "addmm": 1, "addmm_": 1}  # each with the position of its first factor
_COPIES = {"_to_copy", "copy_", "cat"}


def _tensors(*values: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.is_meta]


def _nbytes(*values: object) -> int:
    """A broadcast axis is read once."""
    return sum(math.prod(n for n, s in zip(t.shape, t.stride()) if s) * t.element_size() for t in _tensors(values))


def _like(tensor: Tensor) -> Tensor:
    return Layout.shaped_like(tensor).empty(META) if tensor.is_meta else tensor


class Step(TorchDispatchMode):
    """Charges for whatever runs inside it. The host runs ahead of the card, until it has nothing left to launch."""

    def __init__(self) -> None:
        super().__init__()
        self.host = self.seconds = self.flops = 0.0
        self.launches = self.live = self.peak = 0
        self.by_kernel: Counter[str] = Counter()  # in seconds
        self._held: set[int] = set()
        self._results: dict[object, object] = {}

    def charge(self, name: str, moved: float, flops: float = 0, serial: float = 0) -> None:
        """While the `serial` bytes move, the tensor cores are idle."""
        rate = ATTENTION_FLOPS if name == "attention" else MATMUL_FLOPS
        seconds = KERNEL_GAP + max(flops / rate + serial / BANDWIDTH, moved / BANDWIDTH)
        self.host += HOST_LAUNCH
        self.seconds = max(self.seconds, self.host) + seconds
        self.flops += flops
        self.launches += 1
        self.by_kernel[name] += seconds

    def hold(self, *values: object) -> None:
        """Memory counts once a kernel has touched it. A tensor that only serves to compute a shape has none."""
        for storage in (tensor.untyped_storage() for tensor in _tensors(values)):
            if id(storage) not in self._held:
                self._held.add(id(storage))
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.live)

    def _free(self, storage: int, size: int) -> None:
        self._held.discard(storage)
        self.live -= size

    def __torch_dispatch__(self, op: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> object:
        name, inputs = op.overloadpacket.__name__, _tensors(args)
        if name == "_local_scalar_dense" and inputs:  # every test is true, and every count is one
            return True if inputs[0].dtype == torch.bool else 1
        result = self._run(op, args, kwargs or {})
        outputs = _tensors(result)
        if op.is_view or name in _ALLOCATIONS or not outputs:
            self.host += HOST_VIEW
            return result

        self.hold(inputs, outputs)
        read = [] if name in _WRITE_ONLY else outputs if name in _GATHERS else inputs[1:] if name == "copy_" else inputs
        moved = _nbytes(outputs, list({id(tensor): tensor for tensor in read}.values()))
        if name in _MATMULS:
            flops = 2 * inputs[_MATMULS[name]].numel() * outputs[0].shape[-1]
            accumulates = name.startswith("addmm") and inputs[0] is outputs[0]
            self.charge("matmul", moved, flops, serial=_nbytes(outputs) if accumulates else 0)
        else:
            is_pointwise = torch.Tag.pointwise in op.tags or name in _COPIES
            layouts = {Layout.shaped_like(tensor) for tensor in inputs + outputs if tensor.dim()}
            self.charge(name, moved * (UNVECTORIZED if is_pointwise and len(layouts) > 1 else 1))
        return result

    def _run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        """Meta kernels are slow, so each one that makes new tensors runs once for each layout of its arguments."""
        if op.is_view or op._schema.is_mutable or op is torch.ops.aten._unsafe_view.default:
            return op(*args, **kwargs)
        key = op, repr(tree_map_only(Tensor, lambda t: (Layout.shaped_like(t), t.device), (args, kwargs)))
        if key not in self._results or not _tensors(args):
            self._results[key] = op(*args, **kwargs)
        return tree_map_only(Tensor, _like, self._results[key])

    def launch(self, launch: Launch, device: torch.device, *values: object) -> None:
        """On an H200, the loads and stores of a matmul's epilogue left the tensor cores idle."""
        name, moved = launch.kernel.__name__, _nbytes(values)
        self.hold(values)
        if not name.startswith("matmul"):
            return self.charge(name, moved)
        sizes = next(argument for argument in launch.arguments if hasattr(argument, "K"))
        factors = _tensors(values[0] if name == "matmul_pointer" else values[:3])
        flops = 2 * sizes.batches * sizes.M * sizes.N * sizes.K * (len(factors) - 1)
        self.charge("matmul", moved, flops, serial=moved - _nbytes(factors))


class _FlashAttention(torch.autograd.Function):
    """Causal, so it does half of the two products."""

    @staticmethod
    def forward(ctx: Any, step: Step, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        output = Layout.dense(q.shape, q.dtype, order=(0, 2, 1, 3)).empty(META)
        ctx.step, ctx.flops = step, 2 * q.numel() * k.shape[2]
        ctx.save_for_backward(q, k, v, output)
        step.hold(output)
        step.charge("attention", _nbytes(q, k, v, output), ctx.flops)
        return output

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        *operands, output = ctx.saved_tensors
        gradients = [torch.empty_like(operand) for operand in operands]
        ctx.step.hold(gradients)
        ctx.step.charge("attention", _nbytes(dy, output, operands, gradients), 2.5 * ctx.flops)
        return None, *gradients


def _autocast_linear(*operands: Tensor | None) -> Tensor:
    return torch.ops.aten.linear.default.decompose(*(each if each is None else each.to(DTYPE) for each in operands))


@contextlib.contextmanager
def _on_an_h100(step: Step) -> Iterator[None]:
    """Meta tensors act as CUDA tensors under autocast, and fusedact runs its plans as if no dispatch mode watched."""
    replaced = {"dispatch_mode_count": lambda: 0, "autocast_dtype": lambda _: DTYPE}
    replaced["is_any_autocast_enabled"] = lambda: True
    with contextlib.ExitStack() as stack:
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        override = partial(library.impl, dispatch_key="AutogradMeta")
        override("scaled_dot_product_attention", lambda q, k, v, *_, **__: _FlashAttention.apply(step, q, k, v))
        override("linear", _autocast_linear)
        for module in [module for name, module in sys.modules.items() if name.startswith("fusedact.")]:
            for name in replaced.keys() & vars(module).keys():
                stack.enter_context(mock.patch.object(module, name, replaced[name]))
        stack.enter_context(mock.patch.object(facts, "_autocasts", lambda device: True))  # what the tracer knows
        stack.enter_context(mock.patch.object(facts, "_autocast_dtype", lambda *_: facts.Fact(DTYPE)))
        stack.enter_context(mock.patch.object(Launch, "__call__", lambda *arguments: step.launch(*arguments)))
        stack.enter_context(fusedact.testing.compiled_for("sm_90"))
        yield


def modelled(case: ModelCase, *, fused: bool, logits: bool = True) -> Step:
    step, model, x = Step(), case.model(META, DTYPE), case.input(case.shape, META, DTYPE)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    moments = [torch.empty_like(parameter) for parameter in trained * 2]
    step.hold(list(model.parameters()), moments)
    with _on_an_h100(step):
        model = fusedact.fuse(model, logits=logits) if fused else model
        with step:
            case.step(model, x)[-1].backward()
    step.charge("AdamW", ADAMW_PASSES * _nbytes(trained))
    return step


def _cells(name: str, eager: Step, fused: Step) -> dict[str, str]:
    def both(figure: Callable[[Step], object]) -> str:
        return f"{figure(fused)} / {figure(eager)}"

    costliest = [f"{kernel} {seconds * 1e3:.1f}" for kernel, seconds in fused.by_kernel.most_common(6)]
    return {
        "": name,
        "speed-up": f"{eager.seconds / fused.seconds:.2f}",
        "peak": f"{fused.peak / eager.peak - 1:+.0%}",
        "ms": both(lambda step: f"{step.seconds * 1e3:.0f}"),
        "peak GiB": both(lambda step: f"{step.peak / 2**30:.1f}"),
        "TFLOP": both(lambda step: f"{step.flops / 1e12:.1f}"),
        "launches": both(lambda step: step.launches),
        "ms in the fused step": ", ".join(costliest),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step_model", description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a regular expression that picks the steps by name")
    only, rows = parser.parse_args().only, []
    for case in cases.finetuning(gpu=True):
        if re.search(only, case.name):
            eager = modelled(case, fused=False)
            rows.append(_cells(case.name, eager, modelled(case, fused=True)))
            rows.append(_cells(f"{case.name}, logits=False", eager, modelled(case, fused=True, logits=False)))
    if not rows:
        parser.error(f"no step's name matches {only!r}")
    print(HEADING, markdown_table(list(rows[0]), (row.values() for row in rows)), sep="\n", end="")


if __name__ == "__main__":
    main()
