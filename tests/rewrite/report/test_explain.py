import collections
import copy
import dataclasses
import inspect
import random
import re
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedact
from fusedact.rewrite.patterns import steps
from tests.rewrite.compare import Block, layer, mlp, net, on_routes, trained


def rows(model, *inputs):
    return {entry.name: entry for entry in fusedact.explain(model, *inputs).skipped}


def test_lists_and_prints_chains():
    branching = net(lambda self, x: self.fc(x).relu() * id(x), fc=nn.Linear(8, 8))
    report = fusedact.explain(fusedact.fuse(nn.ModuleDict({"ffn": mlp(), "odd": branching})))
    assert [(chain.layers, chain.pattern, chain.route) for chain in report.fused] == [
        (("ffn.0", "ffn.2"), "mlp[gelu]", None)
    ]
    assert [entry.name for entry in report.skipped] == ["odd"]
    for text in (
        "ffn  x1  mlp[gelu]",
        "Its forward cannot be traced: it reaches code that calls id",
        "Fused 1 chain, with 2 of 3 layers.",
    ):
        assert text in str(report)


def test_previews_an_unfused_model_without_changing_it():
    model = layer()
    report = fusedact.explain(model, torch.randn(5, 8))
    assert report.fused[0].route is not None and "Would fuse 1 chain, with 1 of 1 layer" in str(report)
    assert not fusedact.explain(model).applied


@on_routes("unfused", "library", "triton")
def test_shows_the_route_taken(route):
    report = fusedact.explain(fusedact.fuse(layer()), torch.randn(5, 8))
    assert [chain.route for chain in report.fused] == [route]
    assert report.fused[0].reason and report.difference < 1e-5


def test_shows_a_chain_that_fell_back_or_did_not_run():
    model = net(
        lambda self, x: self.used(x), used=nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval(), unused=layer()
    )
    report = fusedact.explain(fusedact.fuse(model), torch.randn(2, 8, 8))
    assert [(chain.name, chain.route) for chain in report.fused] == [("used.0", "unfused")]
    assert [entry.name for entry in report.skipped] == ["unused.0"]


def test_difference_is_measured(monkeypatch):
    monkeypatch.setattr(steps, "dispatch", lambda op, activation, tensors: F.relu(F.linear(*tensors[:3])) + 0.25)
    assert fusedact.explain(fusedact.fuse(layer()), torch.randn(5, 8)).difference == pytest.approx(0.25, abs=1e-5)


def test_leaves_buffers_inputs_and_generator_alone():
    model = fusedact.fuse(nn.Sequential(nn.ReLU(inplace=True), trained(Block()), nn.Dropout())).train()
    x = torch.randn(2, 4, 5, 6)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    assert fusedact.explain(model, x).difference == 0
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)


@pytest.mark.parametrize("source", ["python", "numpy", "generator"])
def test_both_runs_draw_the_same_numbers_from_any_generator(x, source):
    generator = torch.Generator()
    draw = {"python": random.random, "generator": lambda: torch.rand(1, generator=generator)}.get(source)
    draw = draw or pytest.importorskip("numpy").random.rand
    model = net(lambda self, x: self.layer(x) + draw(), layer=layer(), generator=generator)
    assert fusedact.explain(model, x).difference < 1e-5


def test_restores_any_plain_container_and_a_buffer_that_grows(x):
    def forward(self, x):
        self.recent.append(x)
        self.sizes.add(len(x))
        self.counts["calls"] += 1
        self.peaks.resize_(8).fill_(1)
        return self.layer(x)

    state = {"recent": collections.deque(maxlen=2), "sizes": set(), "counts": collections.defaultdict(int)}
    model = net(forward, layer=layer(), peaks=torch.zeros(2), **state)
    fusedact.explain(model, x)
    assert not any(state.values()) and model.peaks.tolist() == [0, 0]


@dataclasses.dataclass
class Output:
    logits: torch.Tensor


@pytest.mark.parametrize("wrap", [Output, torch.Tensor.to_sparse])
def test_compares_outputs_that_are_no_dense_tensors(x, wrap):
    calls = iter([0, 3])
    model = net(lambda self, x: wrap(self.layer(x) + next(calls)), layer=layer())
    assert fusedact.explain(model, x).difference == pytest.approx(3)


def test_outputs_of_two_shapes_are_infinitely_far_apart(x):
    lengths = iter([2, 3])
    model = net(lambda self, x: self.layer(x)[: next(lengths)], layer=layer())
    assert fusedact.explain(model, x).difference == torch.inf


@on_routes("auto")
def test_claims_no_difference_where_it_compared_nothing(x):
    assert fusedact.explain(layer().to("meta"), x.to("meta")).difference is None
    assert fusedact.explain(net(lambda self, x: self.layer(x).tolist(), layer=layer()), x).difference is None


def test_a_leaf_input_stays_a_leaf(x):
    def forces(self, x):
        x.requires_grad = True
        return torch.autograd.grad(self.layer(x).sum(), x)

    assert fusedact.explain(net(forces, layer=layer(nn.Tanh())), x.requires_grad_()).difference < 1e-5


def test_names_the_hook_that_keeps_a_forward_from_being_traced():
    def forward(self, x):
        y = self.fc(self.stem(x))
        return y.relu() if self.activates else y

    model = net(forward, stem=hooked(nn.Identity()), fc=nn.Linear(8, 8), activates=True)
    (row,) = fusedact.explain(model).skipped
    assert "reads activates after a hook on stem" in row.reason and "Remove the hook" in row.advice


@pytest.mark.parametrize("follower", [nn.Identity, nn.ReLU])
def test_a_layer_of_fusedact_nn_is_not_blamed_for_its_own_activation(follower):
    layers = fusedact.nn.FusedMLP(8, 16, activation="gelu"), fusedact.nn.FusedLinear(8, 8, activation="silu")
    found = rows(nn.Sequential(*layers, follower()))
    assert {name: row.has_activation for name, row in found.items()} == {"0": False, "1": follower is nn.ReLU}
    assert all("fusedact.nn" in row.reason for row in found.values())


def test_names_a_module_added_after_freezing():
    model = fusedact.fuse(nn.ModuleList([layer()]).eval(), freeze=True)
    model.append(layer())
    assert "Call fuse again" in rows(model)["1.0"].advice


def test_a_norm_that_is_still_fused_is_not_blamed_for_its_new_parent():
    def rms_norm(self, x):
        return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * self.weight

    norm = fusedact.fuse(net(rms_norm, weight=nn.Parameter(torch.ones(8))))
    report = fusedact.explain(net(lambda self, x: self.fc(self.norm(x)).relu(), norm=norm, fc=nn.Linear(8, 8)))
    assert [chain.name for chain in report.fused] == ["norm"]
    assert [row.name for row in report.skipped] == ["fc"]


def test_restores_a_buffer_that_the_model_replaces(x):
    def forward(self, x):
        self.calls = self.calls + 1
        return self.block(x) * self.calls

    model = net(forward, block=mlp(), calls=nn.Buffer(torch.zeros(())))
    assert fusedact.explain(model, x).difference < 1e-5
    assert model.calls == 0


@on_routes("auto")
@pytest.mark.parametrize(
    ("size", "freeze", "expected"), [(8, False, "unfused"), (32, False, "library"), (8, True, "library")]
)
def test_a_small_batch_norm_on_a_cpu_is_not_folded_at_each_call(size, freeze, expected, monkeypatch):
    monkeypatch.setattr("fusedact.policy.chains._SMALLEST_FOLD", 4096)
    monkeypatch.setattr("fusedact.policy.chains._SMALLEST_WORK", 0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).to(memory_format=torch.channels_last)
    model(torch.randn(4, 3, 8, 8))
    with torch.no_grad():
        report = fusedact.explain(fusedact.fuse(model.eval(), freeze=freeze), torch.randn(1, 3, size, size))
    assert report.fused[0].route == expected and report.difference < 1e-5


class Cache:
    """Grows with each step, as transformers' caches do."""

    def __init__(self, *steps):
        self.steps = list(steps)


def decode(self, x, cache=None):
    steps = self.steps if cache is None else cache.steps
    steps.append(self.block(x))
    steps[0].mul_(2)
    self.position += 1
    return torch.stack(steps).sum(0) * self.position


@pytest.mark.parametrize("holder", ["argument", "model"])
def test_leaves_a_cache_as_it_was(x, holder):
    first = torch.ones(5, 8, requires_grad=holder == "argument") * 1  # deepcopy refuses a tensor with a history
    cache = Cache(first)
    model = fusedact.fuse(net(decode, block=mlp(), steps=cache.steps if holder == "model" else [], position=0))
    report = fusedact.explain(model, x, cache=cache if holder == "argument" else None)
    assert report.difference < 1e-5 and report.fused[0].route == "library"
    assert len(cache.steps) == 1 and cache.steps[0] is first and (first == 1).all() and model.position == 0


def test_takes_an_argument_that_cannot_be_copied(x):
    model = net(lambda self, x, lock: self.block(x.relu_()), block=mlp())
    assert fusedact.explain(model, x, threading.Lock()).difference < 1e-5
    assert (x < 0).any()


def test_a_layer_whose_weight_zero3_has_partitioned_is_counted():
    model = mlp()
    for parameter in model.parameters():
        parameter.ds_shape, parameter.data = parameter.shape, torch.empty(0)
    model[0].register_forward_pre_hook(lambda module, args: None)
    assert "0 of 2 layers" in str(fusedact.explain(model))


def test_repeated_layers_share_a_row_and_names_are_not_wrapped():
    def block(activation):
        return nn.ModuleDict({"attention": nn.Linear(8, 8), "mlp": mlp(), "long" * 40: layer(activation)})

    model = nn.ModuleDict({"layers": nn.ModuleList(block(nn.Tanh() if i == 7 else nn.ReLU()) for i in range(12))})
    first, _, _, *lines = str(fusedact.explain(fusedact.fuse(model))).splitlines()
    assert first == "Fused 24 chains, with 36 of 48 layers."
    assert [row.split(maxsplit=2) for row in lines] == [
        ["layers.*.mlp", "x12", "mlp[gelu]"],
        [f"layers.*.{'long' * 40}.0", "x11", "linear + relu"],
        [f"layers.7.{'long' * 40}.0", "x1", "linear + tanh"],
    ]


def test_siblings_share_a_row_and_a_reason_is_printed_once():
    def block():
        return nn.ModuleDict({name: nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Tanh()) for name in ("a", "b")})

    text = str(fusedact.explain(nn.ModuleDict({"layers": nn.ModuleList([block(), block()]), "head": block()})))
    assert text.startswith("Would fuse 0 chains, with 0 of 6 layers. Would skip 6 layers with an activation.")
    assert "  layers.*.{a,b}.0  x4\n  head.{a,b}.0  x2\n" in text and text.count("Dropout") == 1


def hooked(module):
    module.register_forward_hook(lambda *_: None)
    return module


def counting(self, x):
    self.calls = 1
    return F.gelu(self.fc(x))


class Swish(nn.Module):
    def forward(self, x):
        with torch.no_grad():
            return x * x.sigmoid()


class Binarise(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.sign())


def around(forward, **attributes):
    return lambda: net(forward, fc=nn.Linear(8, 8), **attributes)


def deep(module, levels):
    return deep(nn.Sequential(module), levels - 1) if levels else module


# Each model, the name in its one row, and words of its reason and of its advice.
BROKEN = {
    "dropout": (around(lambda self, x: F.dropout(self.fc(x)).relu()), "fc", "`dropout` (HERE", "eval mode"),
    "view": (around(lambda self, x: self.fc(x).t().relu()), "fc", "`t` (HERE lies between it and its relu", ""),
    "norm": (around(lambda self, x: self.ln(self.fc(x)).relu(), ln=nn.LayerNorm(8)), "fc", "LayerNorm `ln`", ""),
    "order": (around(lambda self, x: ((self.fc(x) + x) * x).relu()), "fc", "then `mul` (HERE", "in that order"),
    "reader": (around(lambda self, x: (z := self.fc(x)).relu() + z.max()), "fc", "see `max` (HERE", "reader"),
    "distant sine": (around(lambda self, x: F.dropout(self.fc(x)).sin()), "fc", "it and its sin", "eval mode"),
    "layer's hook": (lambda: nn.Sequential(hooked(nn.Linear(8, 8)), nn.ReLU()), "0", "it has hooks", "hook"),
    "activation's hook": (lambda: layer(hooked(nn.ReLU())), "0", "the ReLU that follows it has hooks", "hook"),
    "parent's hook": (lambda: nn.Sequential(hooked(nn.Sequential(nn.Linear(8, 8))), nn.ReLU()), "0", "hooks", "hook"),
    "geometry": (
        around(lambda self, x: F.conv1d(x, self.fc.weight[..., None], padding=x.size(-1) % 2).relu()),
        "",
        "computed in each call (HERE",
        "F.pad",
    ),
    "lazy": (lambda: nn.Sequential(nn.LazyLinear(8), nn.ReLU()), "0", "no weights yet", "Call the model once"),
}

# The same, where only a guess could tell whether an activation is lost.
UNREADABLE = {
    "forward": (around(counting), "", "writes the attribute calls (HERE", "child module"),
    "activation's forward": (lambda: layer(Swish()), "0", "Swish that follows it reaches code that has a try", "Move"),
    "Function": (around(lambda self, x: Binarise.apply(self.fc(x))), "", "Function Binarise (HERE", "PyTorch's own"),
    "child's Function": (lambda: layer(net(lambda self, x: Binarise.apply(x))), "0", "Binarise (HERE", "PyTorch's own"),
    "fx": (lambda: nn.Sequential(torch.fx.symbolic_trace(layer())), "0", "fx graph", "original"),
}


@pytest.mark.parametrize("case", BROKEN | UNREADABLE)
def test_a_row_says_where_and_what_to_do(case):
    model, name, reason, advice = (BROKEN | UNREADABLE)[case]
    (row,) = fusedact.explain(model()).skipped
    assert (row.name, row.has_activation) == (name, case in BROKEN) and advice in row.advice
    assert re.search(re.escape(reason).replace("HERE", r".*test_explain\.py:\d+\)"), row.reason), row.reason


NO_ACTIVATIONS = {
    "linear": lambda h: h + 2 * h,
    "statistic": lambda h: (t := h.t()) / (t**2).mean().sqrt(),
    "safeguard": lambda h: F.layer_norm(h, (8,)).clamp(-65000, 65000),
    "fused": lambda h: 30 * torch.tanh(h / 30),
}


@pytest.mark.parametrize("name", NO_ACTIVATIONS)
def test_other_arithmetic_has_no_row(name):
    assert fusedact.explain(around(lambda self, x: NO_ACTIVATIONS[name](self.fc(x)))()).skipped == []


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("levels", range(6))
def test_no_row_for_an_activation_that_is_fused_beyond_a_parents_reach(levels, training):
    def unit():
        return nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))

    block = net(lambda self, x: (self.shortcut(x) + self.body(x)).relu(), shortcut=unit(), body=deep(unit(), 1))
    report = fusedact.explain(deep(block, levels).train(training))
    assert sum(chain.pattern.endswith("batch_norm + residual + relu") for chain in report.fused) == 1
    assert report.skipped == []


def test_the_function_of_a_quantised_layer_is_not_taken_for_an_activation():
    quantised = net(lambda self, x: F.linear(x, Binarise.apply(self.weight)), weight=nn.Parameter(torch.ones(8, 8)))
    assert [row.has_activation for row in fusedact.explain(quantised).skipped] == [False]


def test_a_layer_has_a_row_if_what_follows_it_cannot_be_read():
    (row,) = fusedact.explain(layer(net(lambda self, x: x * (x > id(x))))).skipped
    assert row.name == "0" and "that follows it reaches code that calls id" in row.reason


def test_the_line_is_that_of_the_statement():
    assert f"test_explain.py:{counting.__code__.co_firstlineno + 1})" in rows(around(counting)())[""].reason


def test_a_layer_without_an_activation_has_no_row_or_a_later_one():
    def attention(self, x):
        q = self.q(x).view(-1, 2, 4)
        return x + F.dropout(self.o((torch.cat([-q, q], -1) @ x.view(-1, 8, 1)).flatten(1).repeat(1, 4)))

    model = nn.Sequential(net(attention, q=nn.Linear(8, 8), o=nn.Linear(8, 8)), nn.Linear(8, 8), hooked(nn.ReLU()))
    assert [(row.name, row.has_activation) for row in rows(model).values()] == [("1", True), ("0.o", False)]


def test_an_excluded_module_has_one_row():
    (row,) = fusedact.explain(fusedact.fuse(nn.Sequential(layer(), layer()), exclude=["1"])).skipped
    assert (row.name, row.reason) == ("1", "it is excluded")


@pytest.mark.parametrize("how", ["wrapped", "in place", "forward"])
def test_a_compiled_model_has_no_chains(how):
    model = fusedact.fuse(nn.Sequential(layer(), layer()))
    if how == "wrapped":
        model = torch.compile(model)
    elif how == "in place":
        model.compile()
    else:
        model.forward = torch.compile(model.forward)
    report = fusedact.explain(model)
    assert report.fused == [] and [(row.name, "torch.compile" in row.reason) for row in report.skipped] == [("", True)]


def test_a_method_that_the_compiler_skips_is_not_called_compiled():
    model = net(torch.compiler.disable(lambda self, x: self.inner(x)), inner=layer())
    assert [chain.name for chain in fusedact.explain(model).fused] == ["inner.0"]


def test_a_refusal_inside_a_function_is_not_said_of_the_forward():
    def items(x):
        yield x

    (row,) = fusedact.explain(around(lambda self, x: self.fc(*items(x)).relu())()).skipped
    assert "it reaches code that is a generator (" in row.reason


def test_a_refusal_in_the_standard_library_names_the_line_that_led_there():
    (row,) = fusedact.explain(around(lambda self, x: self.fc(x).relu() if inspect.signature(mlp) else x)()).skipped
    assert "test_explain.py" in row.reason and "inspect.py" not in row.reason


def test_a_forward_whose_layers_are_all_fused_in_another_method_has_no_row():
    def forward(self, x):
        with torch.enable_grad():
            return self.chunk(x)

    model = net(forward, first=nn.Linear(8, 8), second=nn.Linear(8, 8))
    type(model).chunk = lambda self, x: self.second(self.first(x).relu())
    report = fusedact.explain(model)
    assert len(report.fused) == 1 and report.skipped == []


@pytest.mark.slow
def test_distilbert_has_no_layer_that_is_both_fused_and_skipped():
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(vocab_size=8, dim=16, hidden_dim=32, n_layers=2, n_heads=2)
    report = fusedact.explain(transformers.DistilBertModel(config).eval())
    assert [chain.pattern for chain in report.fused] == ["mlp[gelu]"] * 2
    assert not any("ffn" in row.name or row.has_activation for row in report.skipped)


@pytest.mark.slow
def test_the_hooks_of_tensor_parallelism_are_not_the_users_to_remove():
    from torch.distributed import HashStore, destroy_process_group, init_device_mesh, init_process_group
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    try:
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        report = fusedact.explain(parallelize_module(mlp(), init_device_mesh("cpu", (1,)), plan))
    finally:
        destroy_process_group()
    assert report.fused == []
    assert [(row.name, row.reason, row.advice) for row in report.skipped] == [
        (name, "it has hooks", "") for name in plan
    ]


def test_a_forward_that_only_the_real_inputs_make_untraceable(x):
    model = fusedact.fuse(around(lambda self, x, cache=None: self.fc(cache.steps[0] if cache else x).relu())())
    assert not rows(model)
    with pytest.warns(UserWarning, match="no longer fused"):
        found = rows(model, x, Cache(x))
    assert "did not run" in found["fc"].reason and "cannot be traced" in found[""].reason


@pytest.mark.slow
@pytest.mark.parametrize("casts", [True, False])
def test_lora_on_bert_reaches_its_activation(casts):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    config = transformers.BertConfig(hidden_size=16, intermediate_size=32, num_hidden_layers=3, num_attention_heads=2)
    lora = peft.LoraConfig(target_modules=["intermediate.dense"])
    model = transformers.BertModel(config, add_pooling_layer=False).bfloat16()
    report = fusedact.explain(peft.get_peft_model(model, lora, autocast_adapter_dtype=casts))
    assert [chain.pattern for chain in report.fused].count("lora_linear + gelu") == 3


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lora_on_gpt2_reaches_its_activation(dtype):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    model = transformers.GPT2Model(transformers.GPT2Config(vocab_size=8, n_embd=16, n_layer=1, n_head=2)).to(dtype)
    lora = peft.LoraConfig(target_modules=["c_fc"], fan_in_fan_out=True, init_lora_weights=False)
    model = peft.get_peft_model(model, lora, autocast_adapter_dtype=False)
    report = fusedact.explain(model, input_ids=torch.arange(8)[None])
    assert [chain.route for chain in report.fused if chain.pattern.endswith("gelu_tanh")] == ["library"]
    assert report.difference < (1e-5 if dtype == torch.float32 else 0.1)
