"""Runs a fused call beside plain PyTorch, and compares values, gradients, layout and the route taken."""

import contextlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fusedact
from fusedact.activations import TABLE, resolve
from fusedact.policy.comparison import difference

ROOT = Path(__file__).parents[2]
CUDA = torch.cuda.is_available()
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
UNPARAMETERISED = [name for name in TABLE if name != "prelu"]

# Where to centre the pre-activations, and how far to spread them, so that they stay inside an activation's domain.
DOMAINS = dict.fromkeys(["sqrt", "rsqrt", "reciprocal", "log", "log1p", "acosh"], (4.0, 0.3))
DOMAINS |= dict.fromkeys(["asin", "acos", "atanh", "tan"], (0.0, 0.1))


def epilogue(z, bias=None, *, activation=None, prelu_weight=None, scale=None, residual=None, **after):
    z = _affine(z, scale, bias)
    z = z if residual is None else z + residual
    if prelu_weight is not None:
        return _output(torch.where(z > 0, z, z * prelu_weight.to(z.dtype)), **after)
    activation = resolve(activation)
    return _output(activation.definition.reference(z, *activation.values), **after)


def _affine(z, scale, bias=None):
    scaled = z if scale is None else z * scale
    return (scaled if bias is None else scaled + bias).to(z.dtype)


def _output(y, output_scale=None, output_residual=None):
    y = _affine(y, output_scale)
    return y if output_residual is None else y + output_residual


def linear(input, weight, bias=None, **rest):
    return epilogue(F.linear(input, weight), bias, **rest)


def lora_update(input, base, lora_a, lora_b, *, scaling=1.0, bias=None, lora_bias=None, **rest):
    update = F.linear(F.linear(input.to(lora_a.dtype), lora_a), lora_b, lora_bias) * scaling
    return epilogue((base + update).to(base.dtype), bias, **rest)


def lora_linear(input, weight, bias, lora_a, lora_b, **rest):
    return lora_update(input, F.linear(input, weight), lora_a, lora_b, bias=bias, **rest)


def lora_down(input, up, *, activation=None, **rest):
    return lora_linear(gated_activation(input, up, activation=activation), **rest)


def matmul(input, other, bias=None, **rest):
    return epilogue(input @ other, bias, **rest)


def _per_channel(z, axes, **operands):
    vectors = {key: t[(..., *[None] * axes)] for key, t in operands.items() if torch.is_tensor(t) and t.dim() == 1}
    return epilogue(z, **operands | vectors)


def _convolution(function, input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, **rest):
    if isinstance(padding, tuple) and isinstance(padding[0], tuple):
        input, padding = F.pad(input, [zeros for axis in reversed(padding) for zeros in axis]), 0
    if set(weight.shape[2:]) == {1} and padding == 0 and isinstance(stride, tuple):  # see onednn.overruns
        input, stride = input[(..., *[slice(None, None, step) for step in stride])], 1
    z = function(input, weight, None, stride, padding, dilation, groups)
    return _per_channel(z, weight.dim() - 2, bias=bias, **rest)


def _transposed(
    function, input, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1, **rest
):
    z = function(input, weight, None, stride, padding, output_padding, groups, dilation)
    return _per_channel(z, weight.dim() - 2, bias=bias, **rest)


conv1d, conv2d, conv3d = (partial(_convolution, function) for function in (F.conv1d, F.conv2d, F.conv3d))
conv_transpose1d, conv_transpose2d, conv_transpose3d = (
    partial(_transposed, function) for function in (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
)


def depthwise_conv2d(input, weight, **rest):
    return conv2d(input, weight, groups=input.shape[-3], **rest)


def batch_norm(
    input, running_mean, running_var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5, **rest
):
    z = F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    return _per_channel(z, input.dim() - 2, **rest)


def group_norm(input, num_groups, weight=None, bias=None, eps=1e-5, **rest):
    """On a contiguous copy: in channels_last, PyTorch's CPU kernel is inaccurate, and its backward can crash."""
    if weight is None and bias is not None:  # PyTorch 2.11's backward fails on a bias without a weight
        weight = torch.ones_like(bias)
    wide = input.contiguous().to(next((t.dtype for t in (weight, bias) if t is not None), input.dtype))
    return _per_channel(F.group_norm(wide, num_groups, weight, bias, eps).to(input.dtype), input.dim() - 2, **rest)


def rms_norm(input, normalized_shape, weight=None, eps=None, **rest):
    wide = torch.promote_types(input.dtype, torch.float32)
    z = F.rms_norm(input.to(wide), normalized_shape, None if weight is None else weight.to(wide), eps)
    return epilogue(z.to(input.dtype), **rest)


def bias_activation(input, bias, **rest):
    return epilogue(input, bias, **rest)


def apply_activation(x, **rest):
    return epilogue(x, **rest)


def mlp(input, weight1, bias1, weight2, bias2, *, activation, residual=None, output_scale=None):
    hidden = linear(input, weight1, bias1, activation=activation)
    return _output(linear(hidden, weight2, bias2), output_scale, residual)


def gated_activation(gate, up, *, activation="silu"):
    return epilogue(gate, activation=activation) * up


def gated_mlp(input, gate_weight, up_weight, down_weight, *, activation="silu", **optional):
    gate, up = linear(input, gate_weight, optional.get("gate_bias")), linear(input, up_weight, optional.get("up_bias"))
    hidden = gated_activation(gate, up, activation=activation)
    down = linear(hidden, down_weight, optional.get("down_bias"))
    return _output(down, optional.get("output_scale"), optional.get("residual"))


def cross_entropy(logits, target, **settings):
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    loss = F.cross_entropy(logits.reshape(-1, logits.shape[-1]), target.reshape(-1), **settings)
    return loss.reshape(target.shape) if loss.dim() else loss


def linear_cross_entropy(input, weight, target, bias=None, *, scale=None, activation=None, output_scale=None, **rest):
    logits = linear(input, weight, bias, scale=scale, activation=activation, output_scale=output_scale)
    return cross_entropy(logits, target, **rest)


def reference(op):
    return globals()[op]


def relocate(tensor, device, dtype=None):
    """A leaf with the same strides and offset, which `.to` would not keep."""
    flat = tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
    return flat.to(device, dtype, copy=True).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def evaluate(function, arguments, dy, frozen=(), device="cpu", dtype=None):
    """The result, and by name the gradient of every tensor that is not frozen."""
    tensors = {key: relocate(value, device, dtype) for key, value in arguments.items() if torch.is_tensor(value)}
    leaves = {key: tensor.requires_grad_() for key, tensor in tensors.items() if key not in frozen}
    y = function(**arguments | tensors)
    if not leaves:
        return {"output": y}
    grads = torch.autograd.grad(y, list(leaves.values()), dy(y.shape).to(y), materialize_grads=True)
    return {"output": y.detach(), **dict(zip(leaves, grads))}


def exact_noise(shape):
    """Exact in every dtype."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).mul(16).round().div(16)


@dataclass
class World:
    route: str
    device: str
    has_kernels: bool
    launches: list
    vector_launches: list | None = None  # on a CPU's vector kernels, their sources

    def tensor(self, data, dtype=torch.float32, grad=False):
        return torch.as_tensor(data, dtype=dtype, device=self.device).clone().requires_grad_(grad)

    def randn(self, *shape, dtype=torch.float32, grad=False):
        return self.tensor(torch.randn(shape), dtype, grad)

    @contextlib.contextmanager
    def on_route(self):
        with fusedact.record() as calls:
            yield calls
        assert calls and {call.route for call in calls} == {self.route}

    def check(self, op, arguments, *, frozen=(), kernels=None):
        """Compare with float64. `kernels` lists the launches of forward and backward on the Triton route."""
        self.launches.clear()
        with self.on_route():
            got = evaluate(getattr(fusedact, op), arguments, exact_noise, frozen, self.device)
        if self.route == "triton":
            assert self.launches if kernels is None else self.launches == kernels
        assert self.has_kernels or not self.launches
        exact = evaluate(reference(op), arguments, exact_noise, frozen, dtype=torch.float64)
        eager = evaluate(reference(op), arguments, exact_noise, frozen, self.device)
        narrowest = min((t.dtype for t in arguments.values() if torch.is_tensor(t)), key=lambda dtype: dtype.itemsize)
        for key, tensor in got.items():
            assert (tensor.shape, tensor.dtype) == (eager[key].shape, eager[key].dtype), key
            assert_accurate(tensor, exact[key], eager[key], narrowest, key)
        return got["output"], eager["output"]


def assert_accurate(got, exact, eager, dtype, name="output"):
    assert exact.isfinite().all() and got.shape == exact.shape, name
    if dtype == torch.float32:
        error = difference(got, exact, rtol=1e-5)
        assert error.element <= 1e-5 * max(1.0, error.expected_element), name
        return
    error = difference(got, exact)
    allowed = (1.25 if name == "output" else 1.5) * difference(eager, exact).norm
    if exact.numel() < 64:  # over so few roundings, eager's error may be near zero by luck
        allowed += 4 * torch.finfo(dtype).eps * (error.expected_norm + 1)
    assert error.norm <= allowed + 1e-6 * error.expected_norm, name


def seeds(count, *, everyday):
    """The first few are ordinary tests, and the others exhaustive ones."""
    return [seed if seed < everyday else pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(count)]


def saved_tensors(function):
    """The distinct non-empty tensors that `function()` saves for backward, and its result."""
    saved = {}

    def pack(tensor):
        if tensor.numel():
            saved[tensor.data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = function()
    return list(saved.values()), result


def strided(rng, shape, dtype, spread=1.0):
    """Random values in a random layout: dense, permuted, with gaps or off alignment."""
    kind = rng.choice(["dense", "dense", "permuted", "gaps", "offset"]) if shape else "dense"
    order = rng.sample(range(len(shape)), len(shape)) if kind == "permuted" else list(range(len(shape)))
    sizes = [shape[dim] for dim in order]
    if kind in ("gaps", "offset"):
        sizes[-1] = 2 * sizes[-1] if kind == "gaps" else sizes[-1] + 1
    tensor = (torch.randn(sizes) * spread).to(dtype)
    tensor = tensor[..., ::2] if kind == "gaps" else tensor[..., 1:] if kind == "offset" else tensor
    return tensor.permute([order.index(dim) for dim in range(len(shape))])


def random_epilogue(rng, shape, dtype, least_rank=0):
    """Keywords for a random activation and random operands that broadcast to `shape`."""

    def operand(dtypes):
        rank = rng.choice([0, *range(least_rank, len(shape) + 1)])
        sizes = [size if rng.random() < 0.6 else 1 for size in shape[len(shape) - rank :]]
        return strided(rng, sizes, rng.choice(dtypes))

    activation = rng.choice([None, "relu", "gelu", "silu", "tanh", "elu", "prelu"])
    arguments = {name: operand([dtype, torch.float32]) for name in ("bias", "scale") if rng.random() < 0.6}
    if rng.random() < 0.5:
        arguments["residual"] = strided(rng, shape, dtype) if rng.random() < 0.6 else operand([dtype, torch.float32])
    if activation == "prelu":
        arguments["prelu_weight"] = operand([dtype, torch.float32])
    if rng.random() < 0.3:
        arguments["output_scale"] = operand([dtype, torch.float32]) if rng.random() < 0.7 else rng.uniform(-2, 2)
    if rng.random() < 0.3:
        arguments["output_residual"] = strided(rng, shape, dtype) if rng.random() < 0.6 else operand([torch.float32])
    return arguments | {"activation": activation}
