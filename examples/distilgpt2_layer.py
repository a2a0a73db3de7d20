"""The first MLP layer of DistilGPT2, on a real sentence, forward and backward through the Hopper kernel.

Without a GPU the kernel runs in Triton's interpreter. Needs transformers: pip install ".[examples]"
"""

import contextlib

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

import fusedact

MODEL = "distilbert/distilgpt2"
SENTENCE = (
    "When the ferry finally left the harbour, an hour late and low in the water, the passengers who had spent the "
    "whole morning complaining about the weather, the coffee and each other fell silent, and stood along the rail to "
    "watch the town slide away behind the breakwater."
)
DTYPE = torch.bfloat16


def layer_and_input() -> list[torch.Tensor]:
    """The hidden states that reach the layer, its weight and its bias."""
    model = AutoModel.from_pretrained(MODEL).eval()
    layer, seen = model.h[0].mlp.c_fc, []
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with torch.no_grad():
        model(**AutoTokenizer.from_pretrained(MODEL)(SENTENCE, return_tensors="pt"))
    return [seen[0], layer.weight, layer.bias]


def forward_and_backward(layer, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    y = layer(*leaves)
    return [y.detach(), *torch.autograd.grad(y.square().sum(), leaves)]


def plain(x, weight, bias):
    return F.gelu(x @ weight + bias, approximate="tanh")


def fused(x, weight, bias):
    return fusedact.matmul(x, weight, bias, activation="gelu_tanh")  # GPT-2 stores its weights as (in, out)


def main() -> None:
    gpu = torch.cuda.is_available()
    x, weight, bias = (tensor.to("cuda" if gpu else "cpu", DTYPE) for tensor in layer_and_input())
    tensors = [x.repeat(64 if gpu else 1, 1, 1), weight, bias]  # a real card needs a batch to fill it

    world = contextlib.nullcontext() if gpu else fusedact.testing.interpreted()
    with world, fusedact.options(route="triton"), fusedact.record() as calls:
        ours = forward_and_backward(fused, tensors)
    eager = forward_and_backward(plain, tensors)
    exact = forward_and_backward(plain, [tensor.double() for tensor in tensors])

    print(f"{tuple(tensors[0].shape)} to {weight.shape[1]} in {DTYPE}, {'on the GPU' if gpu else 'interpreted'}")
    print(f"Route {calls[0].route}: {calls[0].reason}")
    print("Relative error against float64:")
    for name, *results, truth in zip(["output", "d input", "d weight", "d bias"], ours, eager, exact):
        our_error, eager_error = (((result - truth).norm() / truth.norm()).item() for result in results)
        print(f"  {name:9} fusedact {our_error:.1e}   PyTorch {eager_error:.1e}")
        if not our_error <= (1.25 if name == "output" else 1.5) * eager_error:
            raise SystemExit(f"The {name} does not match PyTorch")
    print("fusedact matches PyTorch.")


if __name__ == "__main__":
    main()
