"""How many of transformers' causal models have their loss fused, with no code for any one of them."""

import contextlib
from collections import Counter

import pytest
import torch
from torch import nn

import fusedact

pytestmark = pytest.mark.slow


def hollow_model(transformers, kind, *, one_layer):
    """On the meta device, and without its stacks of layers, which lie before the head and often read values."""
    config = transformers.AutoConfig.for_model(kind)
    for settings in map(vars, (config, config.get_text_config(decoder=True))):
        for name in {"num_hidden_layers", "num_layers", "n_layer", "decoder_layers"} & settings.keys():
            settings[name] = 1 if one_layer else settings[name]
        settings |= {name: 8 for name in ("head_dim", "num_key_value_heads") if settings.get(name, 0) is None}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    for module in list(model.modules()):
        if isinstance(module, nn.ModuleList) and any(next(child.children(), None) for child in module):
            del module[:]
    return model


def output_of(model):
    tokens = torch.zeros(1, 8, dtype=torch.int64, device="meta")
    return model(input_ids=tokens, labels=tokens, use_cache=False)


def runnable_model(transformers, kind):
    """None if it does not run so even without fusedact: many default configurations are incomplete."""
    for one_layer in True, False:
        with contextlib.suppress(Exception):
            output_of(model := hollow_model(transformers, kind, one_layer=one_layer))
            return model
    return None


def is_fused(model, logits):
    with fusedact.options(route="auto"), fusedact.record() as calls:
        output = output_of(fusedact.fuse(model, logits=logits))
    fusedact.unfuse(model)
    op = "cross_entropy" if logits else "linear_cross_entropy"
    return op in [call.op for call in calls] and (output.logits is not None) == logits


@pytest.mark.filterwarnings("ignore")
def test_at_least_170_causal_models(monkeypatch):
    transformers = pytest.importorskip("transformers")
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as KINDS

    for name, answer in {"__bool__": False, "item": 0}.items():  # models ask such things as whether a batch is packed
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda t, read=read, answer=answer: answer if t.is_meta else read(t))
    counts = Counter()
    for kind in KINDS:
        if (model := runnable_model(transformers, kind)) is not None:
            counts.update(runnable=1, loss=is_fused(model, logits=True), head=is_fused(model, logits=False))
    print(f"Of {len(KINDS)} models: {dict(counts)}")
    assert counts["loss"] >= 170 and counts["head"] >= 170
