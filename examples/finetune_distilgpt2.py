"""Fine-tune DistilGPT2 in bfloat16 twice, in eager PyTorch and after `fusedact.fuse`, and compare the two runs.

On a GPU it also compares their step time and peak memory. Without one, it takes a few small steps in Triton's
interpreter. Needs transformers: pip install ".[examples]"
"""

import argparse
import contextlib
import copy
import os
import statistics
from collections import Counter
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

# Triton's interpreter multiplies small tiles with numpy, whose threads would fight PyTorch's for the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import torch
from torch import Tensor, nn
from torch.nn.utils import get_total_norm
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

import fusedact
from fusedact.bench.accuracy import launched_kernels
from fusedact.policy.timing import peak_memory, race

MODEL = "distilbert/distilgpt2"
LEARNING_RATE = 5e-5
LOSS_TOLERANCE = 0.1  # DistilGPT2's logits are so large that bfloat16 rounds each of them by about this much
GRADIENT_TOLERANCE = 1.5  # the fused gradient's error against float32, as a multiple of eager's
CHECKED_STEPS = 3  # later, the two runs have drifted apart, so only their average losses are compared


class Size(NamedTuple):
    steps: int
    sequences: int  # in a batch
    length: int  # of a sequence, in tokens


# Up to about 1,300 tokens a batch, DistilGPT2's MLP applies the derivative inside a TMA matmul. For larger batches,
# cuBLAS and one pointwise kernel are faster, so the timings also cover a batch that is LARGE_BATCH times the size.
ON_A_GPU = Size(steps=100, sequences=8, length=128)
INTERPRETED = Size(steps=3, sequences=1, length=40)
LARGE_BATCH = 8


class Pass(NamedTuple):
    """One forward and backward pass, and the Triton kernels that each half launched."""

    loss: float
    forward: Counter[str]
    backward: Counter[str]


class Trainer:
    """Mixed-precision training: float32 weights, and bfloat16 arithmetic through autocast."""

    def __init__(self, model: nn.Module, route: str = "auto") -> None:
        self.model, self.route = model, route
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)

    def loss(self, batch: Tensor) -> Tensor:
        with torch.autocast(batch.device.type, torch.bfloat16), fusedact.options(route=self.route):
            return self.model(batch, labels=batch, use_cache=False).loss

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step(self, batch: Tensor) -> None:
        self.loss(batch).backward()
        self.update()

    def observed_pass(self, batch: Tensor) -> Pass:
        """A step without its update, which leaves the gradients in the parameters."""
        with launched_kernels() as forward:
            loss = self.loss(batch)
        with launched_kernels() as backward:
            loss.backward()
        return Pass(loss.item(), forward, backward)

    def gradient_error(self, batch: Tensor) -> float:
        """How far the gradients that the parameters hold are from plain PyTorch's in float32, relative to those."""
        parameters = list(self.model.parameters())
        with fusedact.options(route="unfused"):
            exact = torch.autograd.grad(self.model(batch, labels=batch, use_cache=False).loss, parameters)
        differences = [parameter.grad - gradient for parameter, gradient in zip(parameters, exact)]
        return (get_total_norm(differences) / get_total_norm(exact)).item()


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n".join(topics.values())
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from error
    if "\0" in text:
        raise SystemExit(f"{path} holds NUL bytes, so it is UTF-16 or not text. Save it as UTF-8.")
    return text


def pretrained_model(name: str, text: str) -> tuple[nn.Module, list[int]]:
    """The model, and the text as its tokens."""
    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise SystemExit(
            f"Cannot load {name}: {error}\n"
            "Without a network, pass --model FOLDER for a saved model, or --random-weights to train from scratch."
        ) from error
    if tokenizer.vocab_size <= len(tokenizer.all_special_tokens):  # transformers makes an empty one if files are absent
        raise SystemExit(f"{name} has no tokenizer. Save one there with the tokenizer's save_pretrained.")
    return model, tokenizer(text, verbose=False).input_ids


def random_model(text: str) -> tuple[nn.Module, list[int]]:
    """A model of DistilGPT2's shape. Its tokenizer would be a download, so each byte is a token."""
    return GPT2LMHeadModel(GPT2Config(n_layer=6)), list(text.encode())


def make_batches(tokens: list[int], size: Size) -> Tensor:
    """Shuffled batches, each of (sequences, length) tokens."""
    per_batch = size.sequences * size.length
    count = len(tokens) // per_batch
    if count == 0:
        raise SystemExit(f"The text has {len(tokens)} tokens, and one batch needs {per_batch}.")
    sequences = torch.tensor(tokens[: count * per_batch]).view(-1, size.length)
    return sequences[torch.randperm(len(sequences))].view(count, size.sequences, size.length)


def print_kernels(result: Pass, batch: Tensor) -> None:
    print(f"\nTriton launches for a batch of {batch.numel()} tokens. All other work runs in PyTorch's kernels.")
    for name, counts in (("forward", result.forward), ("backward", result.backward)):
        print(f"  {name + ':':10}" + (", ".join(f"{count} x {kernel}" for kernel, count in counts.items()) or "none"))


def check_kernels(result: Pass, batch: Tensor) -> list[str]:
    """Print which kernels ran, and return what is wrong."""
    print_kernels(result, batch)
    kernel = "matmul_tma"
    if batch.is_cuda and (torch.version.hip or torch.cuda.get_device_capability() < (9, 0)):
        print("  This GPU has no TMA, which needs Hopper or later.")
        kernel = "matmul_pointer"
    halves = {"forward": result.forward, "backward": result.backward}
    return [f"{kernel} did not run in {name}" for name, counts in halves.items() if kernel not in counts]


def train(eager: Trainer, fused: Trainer, batches: Tensor, steps: int) -> list[str]:
    """Train both models on the same batches, print their losses and gradients' errors, and return what is wrong."""
    failures, differences = [], []
    for step in range(1, steps + 1):
        batch = batches[(step - 1) % len(batches)]
        eager_pass, fused_pass = eager.observed_pass(batch), fused.observed_pass(batch)
        if step == 1:
            failures += check_kernels(fused_pass, batch)
            print(
                f"\nTolerances: the losses may differ by {LOSS_TOLERANCE}. A gradient's error is taken against float32,"
            )
            print(f"and the fused one may be {GRADIENT_TOLERANCE} times eager's.")
            print("\n  step  eager loss  fused loss  eager error  fused error")
        row = f"{step:6}  {eager_pass.loss:10.4f}  {fused_pass.loss:10.4f}"
        differences.append(abs(fused_pass.loss - eager_pass.loss))
        if step <= CHECKED_STEPS:
            eager_error, fused_error = eager.gradient_error(batch), fused.gradient_error(batch)
            row += f"  {eager_error:11.4f}  {fused_error:11.4f}"
            if not differences[-1] <= LOSS_TOLERANCE:
                failures.append(f"the losses differ in step {step}")
            if not fused_error <= GRADIENT_TOLERANCE * eager_error:
                failures.append(f"the fused gradient is less accurate than eager's in step {step}")
        print(row, flush=True)
        eager.update()
        fused.update()
    difference = statistics.fmean(differences)
    print(f"The two losses differ by {difference:.4f} on average.")
    if not difference <= LOSS_TOLERANCE:
        failures.append("the loss curves differ by more than bfloat16's rounding explains")
    return failures


def print_speed(eager: Trainer, fused: Trainer, batch: Tensor) -> None:
    automatic = Trainer(fused.model)
    with fusedact.record() as calls:
        automatic.step(batch)
    routes = " and ".join(sorted({call.route for call in calls}))
    steps = {
        "eager": partial(eager.step, batch),
        f"fused, route {fused.route}": partial(fused.step, batch),
        f"fused, route auto ({routes})": partial(automatic.step, batch),
    }
    timings = race(steps, batch.device, seconds=1)
    print(f"\nA training step on {batch.numel()} tokens. Peak memory leaves out the weights and the optimizer's state.")
    for name, step in steps.items():
        milliseconds, mebibytes = timings[name].wall * 1e3, peak_memory(step, batch.device) / 2**20
        print(f"  {name:30} {milliseconds:8.2f} ms {mebibytes:8.0f} MiB", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument("--model", default=MODEL, help="a name on the Hugging Face Hub, or a saved model's folder")
    weights.add_argument("--random-weights", action="store_true", help="train from scratch, and download nothing")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on (default: Python's language reference)")
    parser.add_argument("--steps", type=int, help=f"(default: {ON_A_GPU.steps} on a GPU, else {INTERPRETED.steps})")
    arguments = parser.parse_args()
    if arguments.steps is not None and arguments.steps < 1:
        parser.error(f"--steps must be at least 1, got {arguments.steps}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    gpu = torch.cuda.is_available()
    device, size = ("cuda", ON_A_GPU) if gpu else ("cpu", INTERPRETED)
    torch.manual_seed(0)
    text = read_text(arguments.text)
    model, tokens = random_model(text) if arguments.random_weights else pretrained_model(arguments.model, text)
    batches = make_batches(tokens, size).to(device)
    model.to(device).train()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0  # so that the two runs can be compared step by step

    # At these sizes the default route may choose PyTorch's kernels, so the Triton route is forced.
    eager, fused = Trainer(model), Trainer(fusedact.fuse(copy.deepcopy(model)), route="triton")

    print("Model:", "DistilGPT2's shape with RANDOM weights" if arguments.random_weights else arguments.model)
    print("Text:", arguments.text or "Python's language reference", f"({len(tokens)} tokens)")
    print("Device:", torch.cuda.get_device_name() if gpu else "the CPU, with the kernels in Triton's interpreter")
    for pattern, count in Counter(chain.pattern for chain in fusedact.explain(fused.model).fused).items():
        print(f"Fused: {count} x {pattern}")

    with contextlib.nullcontext() if gpu else fusedact.testing.interpreted():
        failures = train(eager, fused, batches, arguments.steps or size.steps)
    if gpu:
        print_speed(eager, fused, batches[0])
        large = batches[0].repeat(LARGE_BATCH, 1)
        print_kernels(fused.observed_pass(large), large)
        fused.update()
        print_speed(eager, fused, large)
    if failures:
        raise SystemExit(f"Failed: {'; '.join(failures)}.")
    print("\nfusedact matches PyTorch.")


if __name__ == "__main__":
    main()
