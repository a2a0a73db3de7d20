"""`fuse` finds adapters in PEFT's layers and in hand-written ones."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

import fusedact
from fusedact.policy.comparison import difference
from tests.rewrite.compare import (
    Gated,
    assert_same,
    compile_and_list,
    mlp,
    net,
    on_routes,
    ops_of,
    patterns,
    results,
    twins,
    with_lora,
)
from tests.support.harness import saved_tensors

BF16 = torch.bfloat16
EXACT = {"rtol": 2e-5, "atol": 2e-5}
ALL = ["gate", "up", "down"]
BLOCK = ["lora_linear", "lora_linear", "lora_down"]


def weights(rank=2):
    return {
        "a": nn.Parameter(torch.randn(rank, 8) / 4),
        "b": nn.Parameter(torch.randn(8, rank) / 4),
        "fc": nn.Linear(8, 8),
    }


def in_place(self, x):
    y = self.fc(x)
    y += (x @ self.a.transpose(0, 1) @ self.b.transpose(0, 1)) * 0.5
    return y


def with_casts(self, x):
    y = self.fc(x)
    return y + F.linear(F.linear(x.to(self.a.dtype), self.a), self.b).mul(3).to(y.dtype)


SPELLINGS = {
    "transposes": lambda self, x: self.fc(x) + x @ self.a.T @ self.b.T,
    "the adapter first": lambda self, x: 4 * (x @ self.a.t() @ self.b.t()) / 8 + self.fc(x),
    "scaled in the middle": lambda self, x: self.fc(x) + F.linear(F.linear(x, self.a) * 2, self.b),
    "in place": in_place,
    "casts": with_casts,
}


@pytest.mark.parametrize("forward", SPELLINGS.values(), ids=SPELLINGS)
def test_hand_written_adapters(forward):
    block = net(lambda self, x: F.gelu(self.layer(x)) + x, layer=net(forward, **weights()))
    fused, plain = twins(block)
    assert patterns(fused) == ["lora_linear + gelu + output_residual"]
    assert assert_same(fused, plain, torch.randn(3, 5, 8), tolerance=EXACT) == ["lora_linear"]


def returns_the_low_rank(self, x):
    low = x @ self.a.T
    return self.fc(x) + low @ self.b.T, low


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.fc(x) + x.flip(0) @ self.a.T @ self.b.T,
        lambda self, x: self.fc(x) + (x @ self.a.T).relu() @ self.b.T,
        lambda self, x: self.fc(x) + x.half().float() @ self.a.T @ self.b.T * self.fc.bias,
        returns_the_low_rank,
    ],
)
def test_what_only_looks_like_an_adapter(forward):
    fused, plain = twins(nn.Sequential(mlp(), net(forward, **weights())))
    assert not any(op.startswith("lora") for op in assert_same(fused, plain, torch.randn(5, 8)))


def test_a_float32_sum_that_is_not_cast_back_stays_float32():
    model = net(lambda self, x: self.fc(x) + x.float() @ self.a.T @ self.b.T, **weights())
    model.fc.bfloat16()
    assert assert_same(*twins(model), torch.randn(5, 8).bfloat16(), tolerance={"rtol": 0, "atol": 0}) == []


def test_the_adapters_bias_and_a_disabled_adapter():
    model = with_lora(nn.Sequential(nn.Linear(1, 1)), ["0"], lora_bias=True, lora_alpha=4)
    values = {"base_layer.weight": 1, "base_layer.bias": 1, "lora_B.default.bias": 1}
    layer = model.base_model.model[0]
    for name, value in values.items():
        nn.init.constant_(layer.get_parameter(name), value)
    layer.lora_A.default.weight.data = torch.tensor([[2.0], [0]])
    layer.lora_B.default.weight.data = torch.tensor([[3.0, 0]])
    fused, plain = twins(model)
    x = torch.ones(1, 1)
    assert fused(x).item() == 16 and assert_same(fused, plain, x) == ["lora_linear"]
    with fused.disable_adapter():
        assert fused(x).item() == 2
    assert fused(x).item() == 16


@on_routes("library", "triton")
@pytest.mark.parametrize(
    ("build", "targets", "ops", "kept"),
    [
        (Gated, ALL, BLOCK, 2),
        (Gated, ["down"], ["lora_down"], 2),
        (Gated, ["up"], ["lora_linear", "gated_activation"], 2),
        (mlp, ["0", "2"], ["lora_linear", "lora_down"], 1),
        (mlp, ["0"], ["lora_linear"], 1),
        (mlp, ["2"], ["lora_down"], 1),
    ],
)
def test_a_block_keeps_only_gate_and_up(build, targets, ops, kept):
    fused, plain = twins(with_lora(build(), targets, use_rslora=True))
    x = torch.randn(5, 8, requires_grad=True)
    assert assert_same(fused, plain, x, tolerance=EXACT) == ops
    saved, _ = saved_tensors(lambda: fused(x))
    assert sum(each.shape == (5, 16) for each in saved) == kept


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dropout", [0, 0.25])
def test_float32_adapters_on_a_16_bit_base(autocast, dropout):
    fused, plain = twins(with_lora(Gated(64, 128).bfloat16(), ALL, lora_dropout=dropout))
    x = torch.randn(96, 64).bfloat16()
    exact = results(copy.deepcopy(plain).float(), x.float())
    with torch.autocast("cpu", BF16, enabled=autocast), fusedact.record() as calls:
        got, eager = results(fused, x), results(plain, x)
        saved, _ = saved_tensors(lambda: fused(x.requires_grad_()))
    assert ops_of(calls) == 2 * ([*BLOCK[:2], "gated_activation", "lora_linear"] if dropout else BLOCK)
    for kind in ("outputs", "gradients"):
        assert [each.dtype for each in got[kind]] == [each.dtype for each in eager[kind]]
        ours, theirs = (
            sum(difference(*pair).relative_norm for pair in zip(run[kind], exact[kind])) for run in (got, eager)
        )
        assert ours <= theirs * (1.01 if dropout else 1)  # with dropout, both may round at the same places
    assert dropout or not [each for each in saved if each.dtype == torch.float32 and each.numel() >= x.numel()]


def test_dropout_draws_eagers_masks_and_spares_the_base():
    layers = {name: nn.Linear(8, 8) for name in "qkv"}
    attention = net(lambda self, x: (self.q(x), self.k(x), self.v(x)), **layers)
    fused, plain = twins(with_lora(attention, list("qkv"), lora_dropout=0.5))
    assert assert_same(fused, plain, torch.randn(5, 8), tolerance=EXACT) == ["lora_linear"] * 3


@pytest.mark.parametrize(("dropout", "ops"), [(0, BLOCK), (0.5, ["lora_linear", "lora_update"] * 3)])
def test_several_adapters(dropout, ops):
    peft = pytest.importorskip("peft")
    model = with_lora(Gated(), ALL, lora_dropout=dropout)
    options = {"init_lora_weights": False, "lora_dropout": dropout}
    model.add_adapter("second", peft.LoraConfig(r=3, lora_alpha=5, target_modules=ALL, **options))
    model.base_model.set_adapter(["default", "second"])
    found = assert_same(*twins(model.train()), torch.randn(5, 8), tolerance=EXACT)
    assert [op for op in found if op != "gated_activation"] == ops


def test_a_changing_strength():
    fused, plain = twins(with_lora(Gated(), ALL))
    for strength in (1.0, 0.5, 0.0, -2.0):
        for module in (*fused.modules(), *plain.modules()):
            if hasattr(module, "scaling"):
                module.scaling["default"] = strength
        assert assert_same(fused, plain, torch.randn(5, 8), tolerance=EXACT) == BLOCK


class Quantised(nn.Module):
    """It keeps what it returned, as a cache would."""

    def __init__(self):
        super().__init__()
        self.weight, self.kept = nn.Parameter(torch.randint(-8, 8, (8, 8), dtype=torch.int8), requires_grad=False), []

    def forward(self, x):
        with torch.no_grad():
            weight = self.weight.to(x.dtype) / 8
        self.kept.append(F.linear(x, weight))
        return self.kept[-1]


def as_for_bitsandbytes(self, x):
    y = self.fc(x).clone()
    return y + (F.linear(F.linear(x.to(self.a.dtype), self.a), self.b) * 2).to(y.dtype)


@pytest.mark.parametrize("forward", [SPELLINGS["transposes"], as_for_bitsandbytes])
def test_a_quantised_base_stays_opaque(forward):
    fused, plain = twins(net(forward, **weights() | {"fc": Quantised()}))
    assert assert_same(fused, plain, torch.randn(5, 8), tolerance=EXACT) == ["lora_update"]
    assert torch.equal(*fused.fc.kept, *plain.fc.kept)


class Halved(torch.Tensor):
    """A weight that stands for half of its values, as a quantised one stands for others."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is F.linear:
            return F.linear(args[0], args[1].as_subclass(torch.Tensor) / 2, *args[2:])
        return super().__torch_function__(function, types, args, kwargs)


def test_a_quantised_weight_sees_the_models_own_call():
    fused, plain = twins(net(SPELLINGS["transposes"], **weights()))
    for model in fused, plain:
        model.fc.weight = nn.Parameter(model.fc.weight.detach().as_subclass(Halved), requires_grad=False)
    assert assert_same(fused, plain, torch.randn(5, 8), tolerance=EXACT) == ["lora_update"]


class AdaptedQuantised(nn.Module):
    """A parent cannot trace it after another of its kind, whose result has no known dtype."""

    weight = property(lambda self: self.fc.weight)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.a, self.b = Quantised(), nn.Parameter(torch.randn(2, 8) / 4), nn.Parameter(torch.randn(8, 2) / 4)

    def forward(self, x):
        return as_for_bitsandbytes(self, x if x.dtype == self.a.dtype else x.to(self.a.dtype))


@pytest.mark.filterwarnings("error")
def test_a_layer_that_is_fused_on_its_own_is_not_reported_lost():
    fused, plain = twins(Gated(8, 8))
    for model in fused, plain:
        model.gate, model.up, model.down = AdaptedQuantised(), AdaptedQuantised(), AdaptedQuantised()
    assert assert_same(fused, plain, torch.randn(5, 8), tolerance=EXACT).count("lora_update") == 3


@pytest.mark.parametrize("after", [nn.Identity, nn.Tanh])
def test_a_checkpoint_runs_no_more_matmuls_than_eager(after):
    models, counts = twins(with_lora(nn.Sequential(Gated(), after()), ALL)), []
    x = torch.randn(5, 8, requires_grad=True)
    for model in models:
        with profile() as trace:
            checkpoint(model, x, use_reentrant=False).square().sum().backward()
        counts.append(sum(event.name in ("aten::mm", "aten::addmm") for event in trace.events()))
    assert counts[0] == counts[1] - 2 * (after is nn.Identity)  # of the last layer, it repeats only lora_a
    torch.testing.assert_close(*[[each.grad for each in model.parameters() if each.requires_grad] for model in models])


def overwrites(self, x):
    x = x * 2
    x += self.layer(x)
    return x.sin()


def overwrites_through_a_view(self, x):
    x = x * 2
    y = self.layer(x.view(-1, 8))
    x[:, :4].mul_(3)
    return x * y


def overwrites_out_of_sight(self, x):
    x = x * 2
    y = self.layer(x)
    if x.sum().item() != 0:
        x += y
    return x.sin()


@on_routes("library", "unfused")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("forward", "reentrant"),
    [(overwrites, None), (overwrites, True), (overwrites_through_a_view, None), (overwrites_out_of_sight, False)],
)
def test_a_16_bit_model_may_overwrite_the_input(forward, reentrant, autocast):
    models, gradients = twins(with_lora(net(forward, layer=nn.Linear(8, 8)).bfloat16(), ["layer"])), []
    x = torch.randn(64, 8).bfloat16().requires_grad_()
    with fusedact.record() as calls:
        for model in models:
            with torch.autocast("cpu", BF16, enabled=autocast):
                y = model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)
            y.sum().backward()
            gradients.append([each.grad for each in model.parameters() if each.requires_grad])
    assert {call.op for call in calls} == {"lora_linear"}
    assert max(difference(*pair).relative_norm for pair in zip(*gradients)) < 2**-4


@pytest.mark.parametrize("pack", [torch.Tensor.detach, torch.Tensor.clone], ids=["keeps", "copies"])
@on_routes("library")
def test_saved_tensor_hooks_do_not_hide_an_overwritten_input(pack):
    fused, plain = twins(with_lora(net(overwrites_out_of_sight, layer=nn.Linear(8, 8)).bfloat16(), ["layer"]))
    x = torch.randn(64, 8).bfloat16()

    def gradients(model):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed):
            y = model(x)
        return torch.autograd.grad(y.sum(), [each for each in model.parameters() if each.requires_grad])

    if pack is torch.Tensor.detach:
        with pytest.raises(RuntimeError, match="input of a fusedact call has been modified by an inplace operation"):
            gradients(fused)
    else:
        with fusedact.record() as calls:
            assert max(difference(*pair).relative_norm for pair in zip(gradients(fused), gradients(plain))) < 2**-4
        assert ops_of(calls) == ["lora_linear"]


def test_an_input_from_inference_mode():
    fused, plain = twins(with_lora(nn.Sequential(nn.Linear(8, 8)).bfloat16(), ["0"]))
    with torch.inference_mode():
        x = torch.randn(5, 8).bfloat16()
    with fusedact.record() as calls:
        for model in fused, plain:
            model(x).sum().backward()
    assert ops_of(calls) == ["lora_linear"]
    torch.testing.assert_close(*[[each.grad for each in model.parameters()] for model in (fused, plain)])


def test_the_compile_backend_finds_them():
    plain = with_lora(Gated(), ALL)
    torch.compiler.reset()
    compiled, graphs = compile_and_list(copy.deepcopy(plain))
    assert_same(compiled, plain, torch.randn(5, 8), tolerance=EXACT)
    assert graphs == [BLOCK]


@on_routes("auto")
def test_one_token_runs_as_the_model_wrote_it():
    fused, plain = twins(with_lora(Gated(576, 1536), ALL))
    for rows, route in [(1, "unfused"), (128, "library")]:
        x = torch.randn(rows, 576)
        with fusedact.record() as calls:
            got, expected = (results(model, x)["gradients"] for model in (fused, plain))
        assert [(call.op, call.route) for call in calls] == [(op, route) for op in BLOCK]
        assert max(difference(*pair).relative_element for pair in zip(got, expected)) <= 2e-5
