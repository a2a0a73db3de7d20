"""The inputs with which PyTorch tests its own ops, good and bad, on our fused routes."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

import fusedact
from tests.support.harness import assert_accurate, relocate

pytestmark = pytest.mark.slow

CONVOLUTIONS = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"]
OPS = ["linear", "matmul", *CONVOLUTIONS, "batch_norm", "group_norm"]


@pytest.fixture(scope="module")
def infos():
    pytest.importorskip("expecttest", reason="PyTorch's test utilities import it")
    with torch.backends.__allow_nonbracketed_mutation():  # on leaving, it undoes the import's freezing of the flags
        from torch.testing._internal.common_methods_invocations import op_db
    return {info.name.removeprefix("nn.functional."): info for info in op_db if not info.variant_test_name}


def run(function, sample, device, dtype=None):
    """The result, the gradient of each tensor that asks for one, and the other tensors as the call leaves them."""

    def copied(tensor):
        return relocate(tensor, device, dtype).requires_grad_(tensor.requires_grad)

    args, kwargs = tree_map_only(torch.Tensor, copied, ((sample.input, *sample.args), sample.kwargs))
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    y = function(*args, **kwargs)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
    gradients = torch.autograd.grad(y, [t for t in tensors if t.requires_grad], dy, materialize_grads=True)
    return [y.detach(), *gradients, *[t for t in tensors if not t.requires_grad]]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("op", OPS)
def test_samples(fused, infos, op, activation):
    def ours(*args, **kwargs):
        return getattr(fusedact, op)(*args, **kwargs, activation=activation)

    def pytorchs(*args, **kwargs):
        y = infos[op](*args, **kwargs)
        return F.silu(y) if activation else y

    samples = list(infos[op].reference_inputs("cpu", torch.float32, requires_grad=True))
    for sample in samples:
        with fused.on_route():
            got = run(ours, sample, fused.device)
        eager, exact = run(pytorchs, sample, fused.device), run(pytorchs, sample, "cpu", torch.float64)
        for position, (tensor, from_eager, from_exact) in enumerate(zip(got, eager, exact, strict=True)):
            name = f"tensor {position} of {sample.summary()}"
            assert (tensor.shape, tensor.dtype) == (from_eager.shape, from_eager.dtype), name
            assert_accurate(tensor, from_exact, from_eager, torch.float32, name)
    assert len(samples) >= 10 and bool(fused.launches) == fused.has_kernels


def test_error_inputs(fused, infos):
    errors = [
        (op, error) for op in OPS if infos[op].error_inputs_func for error in infos[op].error_inputs(fused.device)
    ]
    for op, error in errors:
        if "not supported for strided" in error.error_regex:  # we take "same" at any stride
            continue
        sample = error.sample_input
        with pytest.raises((ValueError, TypeError), match=f"{op}|padding"):
            getattr(fusedact, op)(sample.input, *sample.args, **sample.kwargs)
    assert len(errors) >= 30 and not fused.launches
