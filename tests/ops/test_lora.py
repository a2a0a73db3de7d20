"""lora_linear, and the two ops that `fuse` uses beside it."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusedact
from fusedact.activations import resolve
from fusedact.ir.layout import Layout
from fusedact.ops.lora import LORA_DOWN, LORA_LINEAR
from fusedact.policy.decision import choose
from tests.support import ptx
from tests.support.calls import arguments, leaves, ours, plain
from tests.support.harness import DTYPES, saved_tensors

BF16 = torch.bfloat16
each_op = pytest.mark.parametrize("op", ["lora_linear", "lora_update", "lora_down"])
on_the_library_route = pytest.mark.parametrize("world", ["library"], indirect=True)


def layer(dtype=torch.float32, adapters=None, rows=(3, 7), inner=24, outer=40, rank=8):
    tensors = {"input": torch.randn(*rows, inner), "weight": torch.randn(outer, inner) / 4, "bias": torch.randn(outer)}
    thin = {"lora_a": torch.randn(rank, inner) / 4, "lora_b": torch.randn(outer, rank) / 4}
    tensors = {name: each.to(dtype) for name, each in tensors.items()}
    return tensors | {name: each.to(adapters or dtype) for name, each in thin.items()} | {"scaling": 0.7}


def on_device(world, keywords, trained=("input", "lora_a", "lora_b")):
    moved = {name: each.to(world.device) for name, each in keywords.items() if torch.is_tensor(each)}
    return keywords | {name: each.requires_grad_(name in trained) for name, each in moved.items()}


@pytest.mark.parametrize(("dtype", "adapters"), [*zip(DTYPES, DTYPES), (BF16, torch.float32)], ids=str)
@pytest.mark.parametrize("activation", [None, "gelu"])
def test_values_and_gradients(world, dtype, adapters, activation):
    world.check("lora_linear", layer(dtype, adapters) | {"activation": activation})


@pytest.mark.parametrize("rows", [(), (1,), (0, 3)], ids=str)
def test_a_vector_one_row_and_no_rows(world, rows):
    keywords = on_device(world, layer(rows=rows))
    got, expected = fusedact.lora_linear(**keywords), plain("lora_linear")(**keywords)
    assert_close(got, expected)
    assert_close(*[torch.autograd.grad(y.sum(), list(leaves(keywords).values())) for y in (got, expected)])


@on_the_library_route
@each_op
def test_any_operands_may_be_frozen(world, op):
    keywords = arguments(op, activation="silu", without=("scale", "output_scale"))
    names = [name for name in leaves(keywords) if "residual" not in name]
    for trained in (*itertools.combinations(names, 1), *itertools.combinations(names, 2)):
        given = keywords | {
            name: leaf.detach().requires_grad_(name in trained) for name, leaf in leaves(keywords).items()
        }
        with world.on_route():
            results = ours(op)(**given), plain(op)(**given)
        gradients = [torch.autograd.grad(y.square().sum(), [given[name] for name in trained]) for y in results]
        assert_close(*gradients, rtol=1e-5, atol=2e-5)


@each_op
def test_double_backward(fused, op):
    keywords, found = arguments(op, fused.device, activation="silu"), []
    sources = list(leaves(keywords).values())
    for function in ours(op), plain(op):
        first = torch.autograd.grad(function(**keywords).square().sum(), sources, create_graph=True)
        found.append(torch.autograd.grad(sum(each.square().sum() for each in first), sources))
    assert_close(*found, rtol=1e-4, atol=1e-3)


def test_an_untrained_float32_adapter_leaves_the_bases_bits(world):
    keywords = on_device(world, layer(BF16, torch.float32) | {"lora_b": torch.zeros(40, 8)})
    with world.on_route():
        y = fusedact.lora_linear(**keywords)
    assert torch.equal(y, F.linear(keywords["input"], keywords["weight"], keywords["bias"]))
    (gradient,) = torch.autograd.grad(y.sum(), keywords["lora_b"])
    expected = 0.7 * (keywords["input"].float() @ keywords["lora_a"].T).sum((0, 1)).expand(40, 8)
    assert_close(gradient, expected)


def test_float32_adapters_keep_no_copy_of_the_input(fused):
    keywords = on_device(fused, layer(BF16, torch.float32))
    saved, _ = saved_tensors(lambda: fusedact.lora_linear(**keywords))
    given = {each.data_ptr() for each in keywords.values() if torch.is_tensor(each)}
    assert [each.shape for each in saved if each.data_ptr() not in given and each.numel() > 1] == [(3, 7, 8)]


def test_autocast_narrows_the_adapter_as_it_does_a_layer(world):
    keywords = on_device(world, layer(BF16, torch.float32))
    with torch.autocast(world.device, BF16), world.on_route():
        y = fusedact.lora_linear(**keywords)
    narrowed = keywords | {name: keywords[name].to(BF16) for name in ("lora_a", "lora_b")}
    results = [
        (each, torch.autograd.grad(each.sum(), keywords["lora_a"])) for each in (y, fusedact.lora_linear(**narrowed))
    ]
    assert_close(*results, rtol=0, atol=0)


@each_op
def test_a_checkpoint_that_ends_in_it_repeats_only_the_first_thin_product(fused, op):
    keywords = arguments(op, fused.device, activation=None, without=("scale", "output_scale"))

    def flops(run):
        with FlopCounterMode(display=False) as counter:
            run(**keywords).sum().backward()
        return counter.get_total_flops()

    assert flops(ours(op)) == flops(plain(op))
    checkpointed = flops(lambda **given: checkpoint(ours(op), **given, use_reentrant=False))
    assert checkpointed == flops(plain(op)) + 2 * 15 * keywords["lora_a"].numel()


@pytest.mark.slow
@on_the_library_route
@each_op
def test_it_compiles_whole_and_takes_a_changing_scaling(world, op):
    keywords = arguments(op, activation="silu")
    torch.compiler.reset()
    compiled = torch.compile(lambda given: ours_now(**given), backend="aot_eager", fullgraph=True)
    ours_now, sources = ours(op), list(leaves(keywords).values())
    for scaling in (1.5, 0.25):
        with world.on_route():
            results = compiled(keywords | {"scaling": scaling}), plain(op)(**keywords | {"scaling": scaling})
        assert_close(*[(y, torch.autograd.grad(y.square().sum(), sources)) for y in results], rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("adapters", [BF16, torch.float32], ids=str)
def test_the_compiled_kernel_passes_its_check_at_a_kink(compiled, adapters):
    with ptx.checked():
        compiled.check(
            "lora_linear", layer(BF16, adapters, rows=(70,), inner=32, outer=72, rank=16) | {"activation": "elu"}
        )
        with compiled.on_route():
            fusedact.lora_linear(**on_device(compiled, layer(BF16, adapters)), activation="relu").sum().backward()


@pytest.mark.slow
def test_a_compiled_checkpoint_leaves_the_products_to_the_compiler():
    keywords, counts = arguments("lora_linear", without=("scale", "output_scale")), []
    for function in fusedact.lora_linear, plain("lora_linear"):
        step = torch.compile(partial(checkpoint, function, use_reentrant=False), backend="aot_eager", fullgraph=True)
        with fusedact.options(route="library"):
            step(**keywords).sum().backward()
            with profile() as trace:
                step(**keywords).sum().backward()
        counts.append(sum(event.name in ("aten::mm", "aten::addmm") for event in trace.events()))
    assert 0 < counts[0] <= counts[1]


def auto_route(op, rows, inner, outer, dtype, adapters, device):
    shapes = {"input": (rows, inner), "weight": (outer, inner), "lora_a": (16, inner), "lora_b": (outer, 16)}
    layouts = {name: Layout.dense(shape, adapters if "lora" in name else dtype) for name, shape in shapes.items()}
    layouts["scaling"] = Layout.of(torch.tensor(2.0))
    needs_grad = [name in ("input", "lora_a", "lora_b") for name in op.operands]
    problem = op.problem(resolve("silu" if op.ends_block else None), op.arrange(**layouts), needs_grad, device, False)
    return choose(problem, "auto").route


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_auto_fuses_smollm2_on_any_cpu(dtype, monkeypatch):
    monkeypatch.setattr("fusedact.policy.ranking.this_processor", lambda: None)
    for op, inner, outer in [(LORA_LINEAR, 576, 192), (LORA_LINEAR, 576, 1536), (LORA_DOWN, 1536, 576)]:
        assert auto_route(op, 512, inner, outer, dtype, torch.float32, torch.device("cpu")) == "library"
    assert auto_route(LORA_LINEAR, 8, 576, 192, dtype, dtype, torch.device("cpu")) == "unfused"


@pytest.mark.parametrize(("adapters", "route"), [(BF16, "library"), (torch.float32, "triton")], ids=str)
def test_auto_fuses_llama_on_a_gpu(adapters, route):
    pytest.importorskip("triton")
    with fusedact.testing.compiled_for("sm_90"):
        for op, inner, outer in [(LORA_LINEAR, 2048, 512), (LORA_LINEAR, 2048, 8192), (LORA_DOWN, 8192, 2048)]:
            assert auto_route(op, 2048, inner, outer, BF16, adapters, torch.device("meta")) == route


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"lora_a": torch.ones(8, 23)}, ValueError, r"lora_a \(8, 23\) and lora_b \(40, 8\) do not fit"),
        ({"lora_b": torch.ones(8, 40)}, ValueError, r"\(out_features, rank\)"),
        ({"weight": torch.ones(24, 40)}, ValueError, r"weight \(24, 40\) must be .* \(40, 24\)"),
        ({"bias": torch.ones(39)}, ValueError, r"bias of shape \(39,\) does not broadcast"),
        ({"lora_a": None}, TypeError, "lora_a must be a tensor, got NoneType"),
        ({"lora_a": torch.ones(8, 24).half()}, TypeError, "lora_a is torch.float16, but must have the dtype of input"),
        (layer(BF16) | {"lora_b": torch.ones(40, 8)}, TypeError, "lora_b is torch.float32, but .* dtype of lora_a"),
        (layer(BF16) | {"weight": torch.ones(40, 24)}, TypeError, "weight is torch.float32, but .* dtype of input"),
        ({"scaling": torch.tensor(2.0)}, TypeError, "scaling must be a number, got Tensor"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        fusedact.lora_linear(**layer() | change)
