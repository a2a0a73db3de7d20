"""`fuse` leaves each module its class, so code that depends on the class goes on working."""

import copy
import functools
import inspect
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fusedact
from fusedact.rewrite.capture.marks import SITE
from tests.rewrite.compare import (
    TOLERANCE,
    Block,
    Gated,
    Net,
    assert_same,
    layer,
    net,
    ops_of,
    torchscript,
    trained,
    twins,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

quiet = pytest.mark.filterwarnings("ignore::UserWarning")


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.child = nn.Linear(8, 8), layer()

    def forward(self, x):
        return self.child(F.relu(self.fc(x)))


class ByType(Base):
    def forward(self, x):
        return F.gelu(self.fc(super(type(self), self).forward(x)))


class ByClass(Base):
    def forward(self, x):
        return F.gelu(self.fc(super(self.__class__, self).forward(x)))


class InAnotherMethod(Base):
    def train(self, mode=True):
        return super(type(self), self).train(mode)


@pytest.mark.parametrize("cls", [ByType, ByClass, InAnotherMethod])
def test_a_module_that_gives_super_its_own_type(x, cls):
    fused, plain = twins(cls())
    assert type(fused) is cls
    assert "linear" in assert_same(fused.eval(), plain.eval(), x)


def quantizable():
    """As `fuse_modules` leaves a convolution and its ReLU, between the stubs of eager-mode quantization."""
    quantization = pytest.importorskip("torch.ao.quantization")
    unit = torch.ao.nn.intrinsic.ConvReLU2d(nn.Conv2d(3, 4, 3), nn.ReLU())
    return quantization, nn.Sequential(quantization.QuantStub(), unit, quantization.DeQuantStub())


STACKS = (nn.Sequential, nn.ModuleList)


def in_a_method(self, x):
    return self.stack(x) * self.factor()


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.stack(x) * (2 if type(self.stack) is nn.Sequential else 3),
        lambda self, x: self.stack(x) * (2 if self.stack.__class__ == torch.nn.Sequential else 3),
        lambda self, x: self.stack(x) * sum(type(child) in STACKS for child in self.children()),
        in_a_method,
    ],
)
def test_a_class_that_the_forward_tests_exactly(x, forward, freeze):
    methods = {"forward": forward, "factor": lambda self: 2 if type(self.stack) is nn.Sequential else 3}
    model = type("Model", (Net,), methods)(stack=layer()).eval()
    expected = model(x)
    fusedact.fuse(model, freeze=freeze)
    assert_close(model(x), expected)
    assert SITE in vars(model.stack)


def test_every_module_keeps_its_class_in_every_copy():
    fused, plain = twins(nn.Sequential(Block(), Gated(), layer()))
    for model in (fused, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert list(map(type, model.modules())) == list(map(type, plain.modules()))


def test_unfusing_the_last_instance_restores_the_class(x):
    def forward(self, x):
        return self.fc(x).relu()

    first, plain = twins(net(forward, fc=nn.Linear(8, 8)))
    second = copy.deepcopy(first)
    fusedact.unfuse(first)
    assert assert_same(second, plain, x) == ["linear"]
    assert type(fusedact.unfuse(second)).forward is forward


def test_a_class_that_cloudpickle_stores_by_value(x):
    fused, plain = twins(net(lambda self, x: self.fc(x).relu(), fc=nn.Linear(8, 8)))
    fused(x)
    assert assert_same(pickle.loads(pytest.importorskip("cloudpickle").dumps(fused)), plain, x) == ["linear"]


@pytest.mark.slow
@torch.no_grad()
def test_diffusers_finds_the_blocks_of_a_fused_flux_by_their_class():
    diffusers = pytest.importorskip("diffusers")
    sizes = {"in_channels": 4, "num_layers": 2, "num_single_layers": 1, "num_attention_heads": 1}
    sizes |= {"attention_head_dim": 8, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    models = twins(diffusers.FluxTransformer2DModel(**sizes, axes_dims_rope=(2, 2, 4)).eval())
    inputs = torch.randn(1, 4, 4), torch.randn(1, 3, 8), torch.randn(1, 8), torch.ones(1)
    outputs = []
    with fusedact.record() as calls:
        for model in models:
            model.enable_cache(diffusers.FirstBlockCacheConfig())
            with model.cache_context("step"):
                outputs.append(model(*inputs, torch.zeros(4, 3), torch.zeros(3, 3)).sample)
    assert_close(*outputs, **TOLERANCE)
    assert "mlp" in ops_of(calls)


@quiet
def test_int8_conversion_after_fuse():
    quantization, model = quantizable()
    image, outputs = torch.randn(2, 3, 6, 6), []
    for each in twins(model.eval()):
        each.qconfig = quantization.default_qconfig
        quantization.prepare(each, inplace=True)(image)
        outputs.append(quantization.convert(each, inplace=True)(image))
        assert type(each[1]) is torch.ao.nn.intrinsic.quantized.ConvReLU2d
    assert torch.equal(*outputs)


@quiet
def test_quantization_aware_training_after_fuse():
    quantization, model = quantizable()
    fused, plain = twins(model)
    for each in (fused, plain):
        each.qconfig = quantization.default_qat_qconfig
        quantization.prepare_qat(each, inplace=True)
        assert type(each[1]) is torch.ao.nn.intrinsic.qat.ConvReLU2d
    assert_same(fused, plain, torch.randn(2, 3, 6, 6))


@pytest.mark.slow
def test_torchvisions_fuse_model():
    fused, plain = twins(pytest.importorskip("torchvision").models.quantization.resnet18().eval())
    fused.fuse_model()
    plain.fuse_model()
    assert list(map(type, fused.modules())) == list(map(type, plain.modules()))


def halved(x):
    return x / 2


class UsesGlobals(Base):
    def forward(self, x):
        return halved(F.relu(self.fc(x)))


def uses_a_closure():
    def doubled(x):
        return x * 2

    class UsesClosure(Base):
        def forward(self, x):
            return doubled(F.relu(self.fc(x)))

    return UsesClosure()


@pytest.mark.parametrize("build", [UsesGlobals, uses_a_closure])
@torch.no_grad()
def test_scripting_finds_the_names_that_a_forward_uses(x, build):
    fused, plain = twins(build())
    assert assert_same(fused, plain, x) == ["linear"]
    assert_close(torchscript("script")(fused)(x), plain(x))


@pytest.mark.parametrize("fuse_first", [False, True])
def test_a_model_whose_accelerate_hooks_were_removed(x, fuse_first):
    hooks = pytest.importorskip("accelerate.hooks")
    model = nn.Sequential(Gated(), layer())
    plain = copy.deepcopy(model)
    if fuse_first:
        fusedact.fuse(model)
    for module in model.modules():
        hooks.add_hook_to_module(module, hooks.ModelHook())
    hooks.remove_hook_from_module(model, recurse=True)
    assert assert_same(fusedact.fuse(model), plain, x) == ["gated_mlp", "linear"]


def test_a_forward_that_is_bound_on_the_instance(x):
    """This is what accelerate leaves, without needing it installed."""
    fused, plain = twins(Gated())
    for module in fusedact.unfuse(fused).modules():
        module.forward = module.forward
    assert assert_same(fusedact.fuse(fused), plain, x) == ["gated_mlp"]


@pytest.mark.parametrize("weight_norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
@pytest.mark.parametrize("rank", [1, 2])
def test_a_convolution_under_weight_norm_is_fused(weight_norm, rank):
    def build():  # a copy would fail on the weight that the hook has computed
        torch.manual_seed(0)
        return nn.Sequential(weight_norm(getattr(nn, f"Conv{rank}d")(3, 4, 3)), nn.LeakyReLU(0.1))

    fused, plain = fusedact.fuse(build()), build()
    for _ in range(2):
        assert assert_same(fused, plain, torch.randn(2, 3, *[6] * rank)) == [f"conv{rank}d"]
        for parameter in (*fused.parameters(), *plain.parameters()):
            parameter.data.add_(0.5)


@pytest.mark.parametrize("transpose", [lambda w: w.T, lambda w: w.t()])
def test_a_product_with_a_transposed_weight_is_fused(x, transpose):
    model = net(lambda self, x: F.gelu(x @ transpose(self.weight)), weight=nn.Parameter(torch.randn(4, 8)))
    assert assert_same(*twins(model), x) in (["linear"], ["matmul"])


@pytest.mark.parametrize("freeze", [False, True])
def test_threads_that_make_the_first_call_together_share_one_variant(freeze):
    fused, plain = twins(trained(Block()), freeze=freeze)
    image, barrier = torch.randn(2, 4, 5, 6), threading.Barrier(8)

    @torch.no_grad()
    def call(_):
        barrier.wait()
        return fused(image)

    with fusedact.record() as calls, ThreadPoolExecutor(8) as pool:
        assert_close(list(pool.map(call, range(8))), [plain(image)] * 8)
    assert ops_of(calls) == ["conv2d"] * 16
    assert list(map(len, vars(fused)[SITE].variants.values())) == [1]


def test_a_switch_has_the_parameters_of_the_original(x):
    def forward(self, x, /, gain=2, mask=None, *others, shift=0.5, **options):
        y = self.fc(x).relu() * gain + shift + len(others) + len(options)
        return y if mask is None else y * mask

    def seen(module):
        code, wrapper = module.forward.__code__, functools.wraps(module.forward)(lambda *args: None)  # as accelerate's
        return code.co_varnames[: code.co_argcount], inspect.signature(wrapper)

    model = net(forward, fc=nn.Linear(8, 8))
    before = seen(model)
    fused, plain = twins(model)
    assert seen(fused) == seen(plain) == before
    for args, kwargs in [((), {}), ((3,), {"shift": 1.0}), ((), {"mask": x}), ((2, None, 7), {})]:
        assert_close(fused(x, *args, **kwargs), forward(plain, x, *args, **kwargs))
        assert_close(plain(x, *args, **kwargs), forward(plain, x, *args, **kwargs))
    assert assert_same(fused, plain, x) == ["linear"]


def test_arguments_by_name_and_by_position(x):
    fused, plain = twins(net(lambda self, x, gain=2, mask=None: self.fc(x).relu() * gain, fc=nn.Linear(8, 8)))
    for args, kwargs in [((3,), {}), ((), {"mask": x}), ((2, x), {}), ((), {"mask": x, "gain": 4})]:
        assert assert_same(fused, plain, x, *args, **kwargs) == ["linear"]
