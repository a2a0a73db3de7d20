"""`fuse` beside the other parts of a language model's training: routed experts, tensor parallelism and Liger's RoPE."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import fusedact

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 9, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "use_cache": False}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
ROUTING = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
EXPERTS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4},
    "deepseek_v3": {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, **LATENT},
}


def build(name, **config):
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **SIZES, **config))


def step(model):
    """The output and the embedding's gradient, which has passed through every layer, and the ops that were fused."""
    with fusedact.options(route="library"), fusedact.record() as calls:
        y = model(torch.arange(8).view(2, 4)).last_hidden_state
        (gradient,) = torch.autograd.grad(y.sin().sum(), model.embed_tokens.weight)
    return (y, gradient), [call.op for call in calls if call.route == "library"]


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
@pytest.mark.parametrize("name", EXPERTS)
def test_routed_experts_are_gated_by_one_op(name, implementation):
    model = build(name, **ROUTING, **EXPERTS[name], experts_implementation=implementation)
    expected, _ = step(model)
    got, ops = step(fusedact.fuse(model))
    assert ops.count("gated_activation") == 1
    assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(sys.platform != "linux" or not dist.is_available(), reason="needs gloo and an interface named lo")
@pytest.mark.filterwarnings("ignore:.*no longer fused")
@pytest.mark.parametrize("fuses_first", [True, False])
def test_tensor_parallel_shards_are_gated_by_one_op(fuses_first, monkeypatch):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model = build("llama")
    expected, _ = step(model)
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = fusedact.fuse(model) if fuses_first else model
        parallelize_module(model.layers[0].mlp, init_device_mesh("cpu", (1,)), plan)
        got, ops = step(model if fuses_first else fusedact.fuse(model))
    finally:
        dist.destroy_process_group()
    assert ops.count("gated_activation") == 1
    assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fuses_first", [True, False])
@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_a_patched_rope_runs_and_costs_no_chain(name, fuses_first, monkeypatch):
    """Liger replaces this global with a Function that overwrites the queries and the keys."""
    plain, calls = build(name, head_dim=8), []
    module = sys.modules[type(plain).__module__]
    rotate, (expected, _) = module.apply_rotary_pos_emb, step(plain)

    class InPlaceRope(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, cos, sin):
            calls.append(q)
            ctx.save_for_backward(cos, sin)
            return tuple(x.data.copy_(rotated) for x, rotated in zip((q, k), rotate(q, k, cos, sin)))

        @staticmethod
        def backward(ctx, dq, dk):
            cos, sin = ctx.saved_tensors
            return *rotate(dq, dk, cos, -sin), None, None

    model = fusedact.fuse(copy.deepcopy(plain))
    _, unpatched = step(model)
    monkeypatch.setattr(module, "apply_rotary_pos_emb", lambda q, k, cos, sin: InPlaceRope.apply(q, k, cos, sin))
    got, ops = step(model if fuses_first else fusedact.fuse(plain))
    assert len(calls) == 1 and ops == unpatched and "rms_norm" in ops
    assert_close(got, expected, rtol=1e-4, atol=1e-4)
