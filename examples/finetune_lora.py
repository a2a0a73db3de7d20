"""Fine-tune SmolLM2 with LoRA twice, in eager PyTorch and after `fusedact.fuse`, and compare the two runs' losses.

It trains under transformers' Trainer or TRL's SFTTrainer, with gradient accumulation and checkpointing.
Needs transformers and peft, and for --trl also trl: pip install ".[examples]" trl
"""

import argparse
import copy
import tempfile
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import transformers
from torch import nn

import fusedact

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQUENCES, ACCUMULATION = 2, 2  # in a batch, and the batches in a step
LOSS_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.05}

Examples = list[dict[str, list[int]]]


def make_examples(tokens: list[int], length: int) -> Examples:
    starts = range(0, len(tokens) - length + 1, length)
    if len(starts) < SEQUENCES * ACCUMULATION:
        raise SystemExit(f"The text has {len(tokens)} tokens, and one step takes {SEQUENCES * ACCUMULATION * length}.")
    return [dict.fromkeys(["input_ids", "labels"], tokens[start : start + length]) for start in starts]


def train(
    model: nn.Module, tokenizer: transformers.PreTrainedTokenizerBase, examples: Examples, arguments: argparse.Namespace
) -> list[float]:
    """The loss of each step. Nothing here knows whether the model is fused."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "max_steps": arguments.steps,
            "per_device_train_batch_size": SEQUENCES,
            "gradient_accumulation_steps": ACCUMULATION,
            "gradient_checkpointing": True,
            "learning_rate": 1e-3,
            "bf16": arguments.bfloat16,
            "use_cpu": not torch.cuda.is_available(),
            "logging_steps": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
        }
        if arguments.trl:
            import datasets
            import trl

            dataset, config = datasets.Dataset.from_list(examples), trl.SFTConfig(**settings)
            trainer = trl.SFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer)
        else:
            trainer = transformers.Trainer(model, transformers.TrainingArguments(**settings), train_dataset=examples)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face Hub, or a saved model's folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on (default: Python's language reference)")
    parser.add_argument("--steps", type=int, default=5, help="(default: %(default)s)")
    parser.add_argument("--length", type=int, default=256, help="of a sequence, in tokens (default: %(default)s)")
    parser.add_argument("--bfloat16", action="store_true", help="a bfloat16 base and autocast, with float32 adapters")
    parser.add_argument("--trl", action="store_true", help="train under TRL's SFTTrainer")
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.length < 2:
        parser.error(
            f"--steps must be at least 1 and --length at least 2, got {arguments.steps} and {arguments.length}"
        )
    return arguments


def main() -> None:
    arguments = parse_arguments()
    dtype = torch.bfloat16 if arguments.bfloat16 else torch.float32
    text = arguments.text.read_text(encoding="utf-8") if arguments.text else "\n".join(topics.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    examples = make_examples(tokenizer(text, verbose=False).input_ids, arguments.length)

    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype, use_cache=False)
    adapters = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    eager = peft.get_peft_model(base, adapters)
    fused = fusedact.fuse(copy.deepcopy(eager))

    expected = train(eager, tokenizer, examples, arguments)
    with fusedact.record() as calls:
        losses = train(fused, tokenizer, examples, arguments)

    for (op, route), count in Counter((call.op, call.route) for call in calls).items():
        print(f"{count:6} calls of {op} on the route {route}")
    print("\nstep    eager    fused")
    for step, (eager_loss, fused_loss) in enumerate(zip(expected, losses, strict=True), start=1):
        print(f"{step:4} {eager_loss:8.4f} {fused_loss:8.4f}")
    if not all(abs(a - b) <= LOSS_TOLERANCE[dtype] for a, b in zip(expected, losses)):
        raise SystemExit(f"Failed: the losses differ by more than {LOSS_TOLERANCE[dtype]}.")
    print("\nfusedact matches PyTorch.")


if __name__ == "__main__":
    main()
