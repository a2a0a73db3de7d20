"""A fused model is the same model: its state, hooks and copies behave as before."""

import copy
import gc
import inspect
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import fusedact
from tests.rewrite.compare import (
    Block,
    Gated,
    assert_same,
    layer,
    mlp,
    net,
    on_routes,
    patterns,
    reasons,
    trained,
    twins,
)

quiet = pytest.mark.filterwarnings("ignore:fuse found nothing", "ignore:.*no longer fused", "ignore::FutureWarning")


@pytest.fixture
def image():
    return torch.randn(2, 4, 5, 6)


def test_names_parameters_and_checkpoints_are_unchanged(image):
    model, other = trained(Block()), trained(Block())
    before = list(model.named_modules()), [id(p) for p in model.parameters()], list(model.state_dict()), repr(model)
    assert fusedact.fuse(model) is model
    after = list(model.named_modules()), [id(p) for p in model.parameters()], list(model.state_dict()), repr(model)
    assert after == before
    assert isinstance(model, Block) and list(inspect.signature(model.forward).parameters) == ["x"]
    model(image)
    model.load_state_dict(other.state_dict(), strict=True)
    assert len(assert_same(model, other, image)) == 2
    Block().load_state_dict(model.state_dict(), strict=True)


@on_routes("library", "triton")
def test_weights_are_never_stale(image):
    fused = trained(Block())
    plain = copy.deepcopy(fused)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (fused, plain)]
    fusedact.fuse(fused)
    for training in (False, True, False):
        for model, optimizer in zip((fused, plain), optimizers):
            optimizer.zero_grad()
            model.train(training)(image).square().mean().backward()
            optimizer.step()
            model.bn1.running_mean.data.add_(0.1)
        with torch.no_grad():
            assert len(assert_same(fused.eval(), plain.eval(), image)) == 2


def saved_and_loaded(model):
    torch.save(model, buffer := io.BytesIO())
    buffer.seek(0)
    return torch.load(buffer, weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded]
)
def test_copies_are_fused_and_use_their_own_weights(image, duplicate):
    fused, plain = twins(trained(Block()))
    fused(image)
    second = duplicate(fused)
    nn.init.zeros_(fused.conv1.weight)
    assert len(assert_same(second, plain, image)) == 2
    assert type(fusedact.unfuse(second)) is Block


def test_a_shallow_copy_uses_its_own_attributes(x):
    fused, plain = twins(net(lambda self, x: self.fc(x).relu() * self.gain, fc=nn.Linear(8, 8), gain=2))
    fused(x)
    second = copy.copy(fused)
    second.gain = plain.gain = 3
    assert assert_same(second, plain, x) == ["linear"]


def test_a_bound_forward_keeps_its_model(x):
    plain = mlp()
    forward = fusedact.fuse(copy.deepcopy(plain)).forward
    assert_close(forward(x), plain(x))


def checks_its_input(self, x):
    if x.size(0) > 99:
        raise ValueError("too many rows")
    return self.fc(self.refused(x)).relu()


def refused(self, x):
    self.calls = 1
    return self.inner(x)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_deleted_model_is_freed_without_the_collector(freeze):
    model = net(checks_its_input, fc=nn.Linear(8, 8), refused=net(refused, inner=nn.Sequential(mlp(), Gated()))).eval()
    x = torch.randn(5, 8)
    references = list(map(weakref.ref, [x, *model.modules(), *model.parameters()]))
    gc.disable()
    try:
        with torch.no_grad(), fusedact.record() as calls:
            fusedact.fuse(model, freeze=freeze)(x)
        assert calls
        del model, x, calls
        assert [reference() for reference in references] == [None] * len(references)
    finally:
        gc.enable()


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy])
def test_a_child_that_is_added_later_is_fused_unless_it_is_excluded(x, duplicate):
    model = nn.Sequential(layer(), net(refused, inner=nn.Identity()), net(refused, inner=nn.Identity()))
    plain, fused = copy.deepcopy(model), duplicate(fusedact.fuse(model, exclude=["2"]))
    for index in (1, 2):
        plain[index].inner = mlp()
        fused[index].inner = copy.deepcopy(plain[index].inner)
    assert assert_same(fused, plain, x) == ["linear", "mlp"]


def test_other_instances_are_untouched(image):
    fusedact.fuse(trained(Block()))
    with fusedact.record() as calls:
        trained(Block())(image)
    assert not calls


def test_a_class_that_wraps_the_fused_one():
    class Doubled:
        def forward(self, x):
            return super().forward(x) * 2

    fused, plain = twins(layer())
    for model in (fused, plain):
        model.__class__ = type("Wrapped", (Doubled, type(model)), {})
    assert_same(fused, plain, torch.randn(5, 8))
    assert assert_same(fusedact.fuse(fused), plain, torch.randn(5, 8)) == ["linear"]


def test_data_parallel_replicas_use_their_own_weights():
    fused, other, x = fusedact.fuse(layer()), layer(), torch.randn(5, 8)
    fused(x)
    # What torch.nn.parallel.replicate does, which itself needs a GPU.
    replica = fused._replicate_for_data_parallel()
    replica._modules["0"] = child = fused[0]._replicate_for_data_parallel()
    child.weight, child.bias = other[0].weight * 1, other[0].bias * 1
    with fusedact.record() as calls:
        assert_close(replica(x), other(x))
    assert len(calls) == 1


@on_routes("auto")  # torch.func needs plain PyTorch ops
def test_functional_call_and_vmap():
    fused, plain = twins(mlp())
    weights, x = dict(mlp().named_parameters()), torch.randn(3, 5, 8)

    def gradients(model):
        loss = lambda weights, x: torch.func.functional_call(model, weights, x).sum()  # noqa: E731
        return torch.vmap(torch.func.grad(loss), (None, 0))(weights, x)

    assert_close(gradients(fused), gradients(plain))


def test_slices_of_a_sequential():
    fused, plain = twins(mlp())
    assert_same(fused[:2], plain[:2], torch.randn(5, 8))


def test_meta_device_then_real_weights():
    with torch.device("meta"), fusedact.options(route="auto"):
        fused = fusedact.fuse(mlp())
        assert fused(torch.empty(5, 8)).shape == (5, 8)
    plain = mlp()
    fused.load_state_dict(plain.state_dict(), assign=True)
    assert assert_same(fused, plain, torch.randn(5, 8)) == ["mlp"]


def test_unfuse_restores_the_model(image):
    model = nn.Sequential(trained(Block()))
    before = [(type(module), set(vars(module))) for module in model.modules()]
    fusedact.fuse(fusedact.fuse(model))(image)
    assert fusedact.unfuse(model) is model
    assert [(type(module), set(vars(module))) for module in model.modules()] == before


@quiet
@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize("index", [0, 1])
def test_hooks_fire_once_and_see_the_preactivation(before, index):
    model, x, seen = layer(), torch.randn(5, 8), []
    if not before:
        fusedact.fuse(model)(x)
    handle = model[index].register_forward_hook(lambda _, args, output: seen.append((output, args[0])[index]))
    if before:
        fusedact.fuse(model)
    assert not seen
    model(x)
    assert_close(seen, [x @ model[0].weight.t() + model[0].bias])
    assert "has hooks" in reasons(model)["0"]
    handle.remove()
    assert assert_same(model, fusedact.unfuse(copy.deepcopy(model)), x) == ["linear"]


@quiet
@pytest.mark.parametrize(
    "register",
    [
        lambda child, hook: child.register_forward_pre_hook(hook),
        lambda child, hook: child.register_full_backward_hook(hook),
        lambda child, hook: child.register_full_backward_pre_hook(hook),
        lambda child, hook: nn.modules.module.register_module_forward_hook(
            lambda m, *_: hook() if m is child else None
        ),
    ],
)
def test_every_kind_of_hook(register):
    model, x, fired = fusedact.fuse(layer()), torch.randn(5, 8, requires_grad=True), []
    model(x)
    with register(model[0], lambda *_: fired.append(1)):
        model(x).sum().backward()
    assert fired == [1]


def test_hooks_on_the_fused_module_itself_cost_nothing():
    fused, plain = twins(layer())
    for model in (fused, plain):
        model.register_forward_hook(lambda module, args, output: output * 2)
    assert assert_same(fused, plain, torch.randn(5, 8)) == ["linear"]


@quiet
@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        lambda linear: prune.l1_unstructured(linear, "weight", 0.5),
        nn.utils.weight_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
    ],
)
def test_pruning_and_weight_norm(before, change):
    fused, x = layer(), torch.randn(5, 8)
    plain = copy.deepcopy(fused)
    if not before:
        fusedact.fuse(fused)(x)
    for model in (fused, plain):
        torch.manual_seed(2)
        change(model[0])
    if before:
        fusedact.fuse(fused)
    for _ in range(2):
        assert_same(fused, plain, x)


def test_lost_fusion_warns_once_for_the_model():
    fused, plain = twins(nn.Sequential(Gated(), Gated()))
    for module in fused.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="0.down is no longer fused: it has hooks") as caught:
        for _ in range(2):
            assert assert_same(fused, plain, torch.randn(5, 8)) == ["gated_activation"] * 2
    assert len(caught) == 1


@quiet
def test_lazy_layers_are_fused_once_they_exist():
    model = fusedact.fuse(nn.Sequential(nn.LazyLinear(4), nn.ReLU()))
    model(torch.randn(5, 8))
    assert assert_same(model, fusedact.unfuse(copy.deepcopy(model)), torch.randn(5, 8)) == ["linear"]


def test_tensor_subclass_sees_the_original_calls():
    seen = []

    class Logging(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    fusedact.fuse(mlp())(torch.randn(5, 8).as_subclass(Logging))
    assert seen == ["linear", "gelu", "linear"]


def test_exclude():
    model = fusedact.fuse(nn.Sequential(layer(), layer(), layer()), exclude=["0", "2.[1]"])
    assert [chain.name for chain in fusedact.explain(model).fused] == ["1.0"]
    assert reasons(model)["0"] == "it is excluded"
    assert len(patterns(fusedact.fuse(model))) == 3


def test_warns_when_nothing_is_fused():
    with pytest.warns(UserWarning, match="nothing to fuse in Sequential"):
        fusedact.fuse(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fusedact.fuse(torch.relu), TypeError, "must be a torch.nn.Module, got builtin_function"),
        (lambda: fusedact.unfuse(None), TypeError, "must be a torch.nn.Module, got NoneType"),
        (lambda: fusedact.explain({}), TypeError, "must be a torch.nn.Module, got dict"),
        (lambda: fusedact.fuse(layer(), exclude="0"), TypeError, "list of module-name globs"),
        (lambda: fusedact.fuse(layer(), exclude=["head*"]), ValueError, "'head\\*' matches none"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_small_model_through_the_triton_kernels(triton):
    depthwise = nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.BatchNorm2d(4), nn.ReLU6())
    model = nn.Sequential(Block(), depthwise, nn.Flatten(), nn.Linear(16, 8), nn.Tanh(), Gated(), mlp())
    fused, plain = twins(trained(model).to(triton.device))
    with fusedact.record() as calls:
        assert_same(fused, plain, torch.randn(2, 4, 4, 4, device=triton.device))
    assert [call.route for call in calls] == ["triton"] * 6
    assert len(triton.launches) > len(calls)


@pytest.mark.parametrize(("bias", "affine"), [(True, True), (False, True), (True, False)])
def test_batch_norm_is_folded_in_one_launch_at_each_call(triton, bias, affine):
    model = nn.Sequential(nn.Linear(8, 130, bias), nn.BatchNorm1d(130, eps=0.1, affine=affine), nn.ReLU())
    fused, plain = twins(trained(model).to(triton.device))
    for _ in range(2):
        triton.launches.clear()
        with torch.no_grad():
            assert_same(fused, plain, triton.randn(5, 8))
        assert triton.launches == ["fold_kernel", "matmul_pointer"]
        for twin in (fused, plain):
            twin[1].running_var.data.mul_(2)


def test_torch_function_mode_sees_the_original_calls(x):
    class Halve(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return result / 2 if function is nn.functional.linear else result

    fused, plain = twins(mlp())
    with Halve():
        assert assert_same(fused, plain, x) == []
    with torch.device("cpu"):
        assert assert_same(fused, plain, x) == ["mlp"]


def test_a_registry_of_subclasses_is_left_alone(x):
    registry = {}

    class Registered(nn.Sequential):
        def __init_subclass__(cls, *, key):
            registry[key] = cls

    class Model(Registered, key="model"):
        pass

    fused, plain = twins(Model(*mlp()))
    assert assert_same(copy.deepcopy(fused), plain, x) == ["mlp"]
    assert registry == {"model": Model}
    assert type(fusedact.unfuse(fused)) is Model


@quiet
def test_parametrization_can_be_removed_after_fuse(x):
    model = net(lambda self, x: (x @ self.weight).relu(), weight=nn.Parameter(torch.randn(8, 8)))
    expected = model(x)
    fusedact.fuse(parametrizations.weight_norm(model))
    assert_close(parametrize.remove_parametrizations(model, "weight")(x), expected)


@pytest.mark.parametrize("name", ["0", "2"])
def test_a_shared_module_is_excluded_by_any_of_its_names(x, name):
    shared = layer()
    fused, plain = twins(nn.Sequential(shared, layer(), shared), exclude=[name])
    assert assert_same(fused, plain, x) == ["linear"]
