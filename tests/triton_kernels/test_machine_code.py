"""What a card would launch, compiled for it and read back."""

import re

import pytest
import torch

import fusedact
from fusedact.activations import TABLE
from fusedact.policy.cache import Name, imposing
from fusedact.testing import compiled_for

pytest.importorskip("triton")

ROWS = 16384
TARGETS = ["sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "gfx942"]
WIDE_LOADS = r"UTMALDG|LDG.*\.128"


@pytest.fixture(autouse=True)
def _backward_epilogues_at_any_size(monkeypatch):
    monkeypatch.setattr("fusedact.policy.gpu_rules.LARGEST_BACKWARD_EPILOGUE", 2**40)


def launched(call, target="sm_90", dtype=torch.bfloat16, training=False, route="triton"):
    """The launches of `call(tensor)`, where `tensor(*shape)` is on the card, and channels_last if it is 4-D."""

    def tensor(*shape, dtype=dtype, nchw=False):
        memory_format = torch.channels_last if len(shape) == 4 and not nchw else torch.contiguous_format
        return torch.empty(shape, dtype=dtype, device="meta", memory_format=memory_format, requires_grad=training)

    with compiled_for(target) as launches, fusedact.options(route=route):
        y = call(tensor)
        if training:
            y.backward(torch.empty_like(y))
    return [launch for launch in launches if launch.kernel.name != "total_kernel"]


def bert(activation, **epilogue):
    def call(t):
        operands = {name: t(*shape) for name, shape in epilogue.items()}
        return fusedact.linear(t(ROWS, 768), t(3072, 768), t(3072), activation=activation, **operands)

    return call


def convolution(channels, outer, taps, stride=1, groups=1, nchw=False):
    return lambda t: fusedact.conv2d(
        t(64, channels, 28, 28, nchw=nchw),
        t(outer, channels // groups, taps, taps, nchw=nchw),
        t(outer),
        stride,
        taps // 2,
        groups=groups,
        activation="silu",
    )


KERNELS = {
    "large": bert("gelu"),
    "whole epilogue": bert("prelu", scale=(3072,), residual=(ROWS, 3072), prelu_weight=(3072,)),
    "float32 residual": lambda t: fusedact.linear(
        t(ROWS, 768), t(768, 768), residual=t(ROWS, 768, dtype=torch.float32)
    ),
    "unaligned": lambda t: fusedact.linear(t(ROWS, 771), t(1001, 771), t(1001), activation="relu"),
    "split-K": lambda t: fusedact.linear(t(8, 8192), t(512, 8192), t(512), activation="silu"),
    "batched": lambda t: fusedact.matmul(t(32, 1024, 512).mT, t(32, 1024, 512), activation="relu"),
    "mlp": lambda t: fusedact.mlp(
        t(ROWS, 768), t(3072, 768), t(3072), t(768, 3072), t(768), activation="gelu", residual=t(ROWS, 768)
    ),
    "gated_mlp": lambda t: fusedact.gated_mlp(t(ROWS, 4096), *t(2 * 11008, 4096).chunk(2), t(4096, 11008)),
    "gated_activation": lambda t: fusedact.gated_activation(*t(ROWS, 2048).chunk(2, dim=1)),
    "3x3": convolution(128, 128, 3),
    "3x3 NCHW": convolution(128, 128, 3, nchw=True),
    "depthwise": convolution(144, 144, 3, groups=144),
    "depthwise NCHW": convolution(144, 144, 5, 2, groups=144, nchw=True),
}


def assert_clean_hopper(launch):
    assert launch.count("HGMMA") and not launch.serialised and not launch.spills


def test_the_main_layer_is_one_clean_launch():
    (plain,), (gelu,) = launched(bert(None)), launched(bert("gelu"))
    assert_clean_hopper(gelu)
    assert gelu.count("UTMALDG") and gelu.grid == (2 * 132, 1, 1)
    assert 2 * (gelu.shared_memory + 1024) <= 228 * 1024 and gelu.kernel.metadata.num_stages == 3  # two on an SM
    elements_a_thread = 128 * 128 // (4 * 32)
    assert 0 < (gelu.count(".") - plain.count(".")) / elements_a_thread <= 14


@pytest.mark.parametrize(
    ("name", "count"),
    [("large", 1), ("whole epilogue", 1), ("float32 residual", 1), ("batched", 1), ("mlp", 3), ("gated_mlp", 2)],
)
@pytest.mark.slow
def test_hopper_matmuls_in_training(name, count):
    launches = launched(KERNELS[name], training=True)
    matmuls = [launch for launch in launches if launch.kernel.name == "matmul_tma"]
    assert len(matmuls) == count and not any(launch.spills for launch in launches)
    for launch in matmuls:
        assert_clean_hopper(launch)
        assert launch.count("UTMALDG")


@pytest.mark.parametrize(
    "geometry",
    [(128, 128, 3), (24, 72, 3, 2), (64, 256, 1), (24, 144, 1), (256, 512, 1, 2), (256, 256, 3, 1, 8)],
    ids=str,
)
@pytest.mark.slow
def test_dense_convolutions_on_hopper(geometry):
    (launch,) = launched(convolution(*geometry))
    assert_clean_hopper(launch)
    assert launch.count(r"UTMALDG|LDGSTS.*\.128") and not launch.count(r"LDG\.E\.U16")


@pytest.mark.parametrize(
    ("channels", "taps", "stride", "loads"),
    [(144, 3, 1, r"LDG\.E\.64"), (96, 3, 2, r"LDG\.E\.64"), (120, 5, 2, r"LDG\.E$"), (96, 7, 1, WIDE_LOADS)],
)
@pytest.mark.slow
def test_depthwise_on_hopper(channels, taps, stride, loads):
    forward, _, *gradients = launched(convolution(channels, channels, taps, stride, channels), training=True)
    assert len(gradients) == 2
    for launch in (forward, *gradients):  # only filters are loaded an element at a time, once for each program
        assert launch.count(loads) >= taps and launch.count(r"LDG\.E\.U16") <= 16 * (taps < 7) and not launch.spills


def narrow_block(width, gated=False, rows=196608):
    def call(t):
        x, up, down, hidden = t(rows, width), t(4 * width, width), t(width, 4 * width), t(4 * width)
        if gated:
            return fusedact.gated_mlp(x, up, t(*up.shape), down, residual=x)
        return fusedact.mlp(x, up, hidden, down, t(width), activation="gelu", residual=x)

    return call


def expansion(depth):
    rows, width = 200704, 4 * depth
    return lambda t: fusedact.linear(
        t(rows, depth), t(width, depth), t(width), activation="gelu", residual=t(rows, width)
    )


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kernel", "call", "training", "names"),
    [
        ("pingpong", KERNELS["mlp"], True, ["matmul_pingpong", "matmul_tma", "matmul_pingpong"]),
        slow("pingpong", KERNELS["gated_mlp"], False, ["matmul_pingpong"]),
        slow("pingpong", KERNELS["gated_mlp"], True, ["matmul_pingpong", "matmul_tma"]),
        slow("pingpong", expansion(64), False, ["matmul_pingpong"]),
        ("staggered", KERNELS["large"], False, ["matmul_tma"]),
        ("shallow", expansion(64), True, ["matmul_shallow"]),
        slow("shallow", expansion(256), True, ["matmul_shallow"]),
        slow("two_layers", narrow_block(128, gated=True), False, ["two_layers_kernel"]),
        slow("two_layers", narrow_block(192), False, ["two_layers_kernel"]),
        slow("two_layers", narrow_block(192, gated=True), False, ["two_layers_kernel"]),
    ],
)
def test_the_named_kernels_are_clean_on_hopper(kernel, call, training, names):
    with imposing(Name("triton", kernel)):
        matmuls = [launch for launch in launched(call, training=training) if launch.count("HGMMA")]
    assert [launch.kernel.name for launch in matmuls] == names
    for launch in matmuls:
        assert_clean_hopper(launch)
    assert ("SR_CLOCKLO" in matmuls[0].assembly) == (kernel == "staggered")


@pytest.mark.parametrize(
    ("call", "name"), [(narrow_block(96), "two_layers_kernel"), (expansion(64), "matmul_shallow")], ids=["mlp", "1x1"]
)
def test_auto_runs_narrow_work_in_one_launch(call, name):
    (launch,) = launched(call, route="auto")
    assert launch.kernel.name == name
    assert_clean_hopper(launch)


@pytest.mark.slow
@pytest.mark.parametrize("target", [target for target in TARGETS if target != "sm_90"])
def test_the_two_layer_kernel_fits_every_gpu(target):
    (launch,) = launched(narrow_block(128, gated=True), target)
    assert launch.kernel.name == "two_layers_kernel" and not launch.spills


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_a_16_bit_gelu_costs_one_special_function_an_element_each_way(activation):
    def special_functions(activation):
        launches = launched(
            lambda t: fusedact.bias_activation(t(ROWS, 2048), None, activation=activation), training=True
        )
        return [(launch.count("MUFU"), launch.count(r"STG\.E\.128") * 8) for launch in launches]

    for (count, elements), (of_indexing, _) in zip(*map(special_functions, (activation, "relu")), strict=True):
        assert count - of_indexing == elements > 0


def test_sizes_that_are_multiples_of_8_load_16_bytes():
    (launch,) = launched(lambda t: fusedact.linear(t(ROWS, 1000), t(1000, 1000), activation="relu"), "sm_80")
    assert launch.count(r"LDGSTS.*\.128") == launch.count("LDGSTS") > 0 == launch.count(r"LDG\.")


def everywhere():
    """The tightest card in float32 runs by default, and CI adds every card in bfloat16."""
    for target in TARGETS:
        yield pytest.param(target, torch.bfloat16, marks=pytest.mark.slow)
        yield pytest.param(target, torch.float32, marks=[] if target == "sm_86" else pytest.mark.exhaustive)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(("target", "dtype"), list(everywhere()), ids=str)
def test_every_kernel_fits_every_card(name, target, dtype):
    launches = launched(KERNELS[name], target, dtype, training=True)
    limit = {"sm_80": 166912, "sm_86": 101376, "sm_120": 101376, "gfx942": 65536}.get(target, 232448)
    assert launches and all(launch.shared_memory <= limit for launch in launches)


@pytest.mark.parametrize("name", TABLE)
@pytest.mark.parametrize("target", ["sm_90", pytest.param("gfx942", marks=pytest.mark.slow)])
def test_every_activation_compiles(name, target):
    def call(t):
        return fusedact.bias_activation(
            t(4, 64), t(64), activation=name, prelu_weight=t(64) if name == "prelu" else None
        )

    for dtype in (torch.float32, torch.float16)[: 1 + (TABLE[name].fast is not None)]:
        assert len(launched(call, target, dtype, training=True)) == 2


@pytest.mark.parametrize("name", ["large", "3x3"])
def test_float32_is_not_truncated_where_pytorch_allows_tf32(name):
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    (launch,) = launched(KERNELS[name], dtype=torch.float32)
    assert launch.count("FFMA") and not launch.count("HG?MMA")


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_offsets_are_64_bits_wide_only_where_needed(target):
    def index_type(rows):
        (launch,) = launched(lambda t: fusedact.linear(t(rows, 16), t(16384, 16), residual=t(rows, 16384)), target)
        source = launch.kernel.src
        return str(source.constants[source.fn.arg_names.index("INDEX"),])

    assert (index_type(65537), index_type(131073)) == ("int32", "int64")


def test_grid_limits():
    launches = launched(lambda t: fusedact.matmul(t(70000, 2, 2), t(70000, 2, 2), activation="relu"), training=True)
    launches += launched(
        lambda t: fusedact.depthwise_conv2d(t(128, 1024, 4, 4, nchw=True), t(1024, 1, 3, 3, nchw=True)), training=True
    )
    assert launches[0].grid[0] == 70000 and all(max(launch.grid[1:]) <= 65535 for launch in launches)


def test_many_row_counts_take_few_compilations():
    def call(t):
        for rows in range(1025, 2049):
            fusedact.linear(t(rows, 768), t(3072, 768), t(3072), activation="relu")

    launches = launched(call)
    assert len(launches) == 1024 and len({launch.kernel.hash for launch in launches}) <= 6


def test_a_repeated_call_skips_the_jit(monkeypatch):
    def call(t):
        KERNELS["large"](t)
        monkeypatch.setattr("triton.runtime.jit.JITFunction.run", None)
        KERNELS["large"](t)

    first, second = launched(call)
    assert first.kernel is second.kernel


@pytest.mark.parametrize(
    "residual", [lambda t: t(ROWS, 3073)[:, 1:], lambda t: t(3072, ROWS).T], ids=["unaligned", "transposed"]
)
def test_a_residual_that_is_not_row_major_keeps_the_whole_pipeline(residual):
    (launch,) = launched(lambda t: fusedact.linear(t(ROWS, 768), t(3072, 768), activation="relu", residual=residual(t)))
    assert launch.kernel.metadata.num_stages == 4


def test_a_tile_that_does_not_fit_gives_up_a_stage(monkeypatch):
    monkeypatch.setattr("fusedact.triton_kernels.common.tiling._slices", lambda *_: (1, 0))
    (launch,) = launched(lambda t: fusedact.linear(t(ROWS, 4096), t(4096, 4096), activation="relu"))
    assert launch.kernel.metadata.num_stages == 3


@pytest.mark.parametrize(("size", "taps", "stride"), [(14, 7, 1), (56, 7, 4), (56, 8, 8)])
def test_small_depthwise_layers_with_large_filters_do_not_spill(size, taps, stride):
    call = lambda t: fusedact.depthwise_conv2d(t(8, 64, size, size), t(64, 1, taps, taps), None, stride, 3)  # noqa: E731
    assert not any(launch.spills for launch in launched(call, training=True))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", sorted(TABLE.keys() - {"prelu", "sin", "cos", "tan"}))
def test_blocks_do_not_spill_with_any_activation(name):
    """libdevice's sin, cos and tan keep an array in local memory, for arguments past 1e5."""
    launches = launched(
        lambda t: fusedact.mlp(t(ROWS, 768), t(3072, 768), t(3072), t(768, 3072), None, activation=name), training=True
    )
    assert len(launches) == 2 and not any(launch.spills or launch.serialised for launch in launches)


def test_a_row_and_a_column_of_one_stride_each_get_their_own_code():
    """Triton 3.6 would compile one function for both, which the interpreter cannot show."""

    def call(t):
        return fusedact.linear(t(48, 16), t(32, 16), t(64)[::2], scale=t(96, 1)[::2])

    (launch,) = launched(call)
    assert len(re.findall(r"tt\.func .*tile\.load_", launch.kernel.asm["source"])) == 2
