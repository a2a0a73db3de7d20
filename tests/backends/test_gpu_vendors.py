"""What cuBLASLt and cuDNN are asked for, with PyTorch's CPU ops standing in for their documented results."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fusedact
from fusedact import compat
from fusedact.backends.candidate import Name
from fusedact.backends.vendor import cudnn, kernels
from fusedact.policy.cache import imposing

pytestmark = pytest.mark.skipif(torch.version.hip is not None, reason="ROCm has neither library")


@pytest.fixture(autouse=True)
def _a_gpus_kernels_on_the_cpu(monkeypatch):
    def addmm_activation(bias, a, b, *, use_gelu=False):
        z = torch.addmm(bias.float(), a.float(), b.float())
        return (F.gelu(z, approximate="tanh") if use_gelu else z.relu()).to(a.dtype)

    def add_relu(input, weight, residual, alpha, bias, *geometry):
        z = F.conv2d(input.float(), weight.float(), bias.float(), *geometry)
        return (z + alpha * residual).relu().to(input.dtype)

    monkeypatch.setattr(kernels, "_CPU_MATMULS", kernels._GPU_MATMULS)
    monkeypatch.setattr(kernels, "_CPU_CONVOLUTIONS", kernels._GPU_CONVOLUTIONS)
    monkeypatch.setattr(compat, "addmm_activation", addmm_activation)
    monkeypatch.setattr(compat, "cudnn_convolution_add_relu", add_relu)
    monkeypatch.setattr(compat, "cudnn_convolution_relu", lambda x, w, *rest: add_relu(x, w, 0, 0, *rest))


def randn(*shape):
    tensor = torch.randn(shape).div(2).bfloat16()
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def run(kernel, description, call):
    with imposing(Name("library", kernel)), fusedact.record() as calls:
        y = call()
    assert calls[0].reason.endswith(description)
    return y.float()


def test_cublaslt_applies_the_gelu():
    x, weight, bias = randn(2, 3, 8), randn(16, 8), randn(16)
    y = run("cublaslt", "cuBLASLt", lambda: fusedact.linear(x, weight, bias, activation="gelu_tanh"))
    assert_close(
        y, F.gelu(F.linear(x.float(), weight.float(), bias.float()), approximate="tanh"), rtol=2**-8, atol=1e-6
    )


@pytest.mark.parametrize("residual", [None, (2, 16, 3, 5)])
def test_cudnn_adds_the_bias_and_the_residual(residual):
    x, weight, bias, residual = randn(2, 8, 5, 7), randn(16, 8, 3, 3), randn(16), residual and randn(*residual)
    geometry = {"stride": (2, 1), "padding": (1, 1), "dilation": (1, 2)}
    y = run(
        "cudnn", "cuDNN", lambda: fusedact.conv2d(x, weight, bias, **geometry, residual=residual, activation="relu")
    )
    z = F.conv2d(x.float(), weight.float(), bias.float(), **geometry)
    assert_close(y, (z if residual is None else z + residual).relu(), rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize(("capability", "listed"), [((7, 5), False), ((8, 0), True)])
def test_cudnn_takes_bfloat16_only_from_ampere_on(monkeypatch, capability, listed):
    with fusedact.record() as calls:
        fusedact.conv2d(randn(2, 8, 5, 5), randn(16, 8, 3, 3), randn(16), activation="relu")
    problem = calls[0].problem
    product = kernels.product_of(problem.op, problem)._replace(
        device=torch.device("cuda", 0), bias=problem.operands["bias"], activation=problem.activation
    )
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert (cudnn.convolution(product) is not None) == listed
