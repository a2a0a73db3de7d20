"""How a CPU's vector kernels are compiled, checked and chosen, and what runs where they cannot."""

import copy
import struct
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedact
from fusedact import trust
from fusedact.activations import TABLE
from fusedact.backends.cpu import compiler, launch, target, walk
from fusedact.language import jit, tl
from fusedact.policy import checking, device, vector_rules
from tests.support import calls
from tests.support.harness import ROOT, UNPARAMETERISED, evaluate, exact_noise

pytestmark = pytest.mark.usefixtures("llvmlite")

LARGE = 512, 512  # a MiB of float32


@pytest.fixture
def by_default(llvmlite, monkeypatch):
    """The default rules in a new process, with the check at first use."""
    if not vector_rules.are_default():
        pytest.skip("the vector kernels are not the default on this platform")
    monkeypatch.setattr(device, "_warned", False)
    monkeypatch.setattr(checking, "_warned_of", set())
    monkeypatch.setattr(launch, "compiled", launch.cache(launch.compiled.__wrapped__))
    with trust.required_on(trust.VECTOR_KERNELS):
        yield


def gating(shape=LARGE, activation="silu", reference=F.silu):
    """How it ran, once its results have been compared with PyTorch's."""
    given = {"gate": torch.randn(shape), "up": torch.randn(shape)}
    with fusedact.record() as log:
        ours = evaluate(lambda gate, up: fusedact.gated_activation(gate, up, activation=activation), given, exact_noise)
    torch.testing.assert_close(ours, evaluate(lambda gate, up: reference(gate) * up, given, exact_noise))
    return log[0].reason


@pytest.mark.usefixtures("by_default")
def test_only_a_large_call_with_long_rows_takes_them():
    assert "then one vector pass" in gating() and "vector" not in gating((32, 512))
    with fusedact.record() as log:
        for format in torch.contiguous_format, torch.channels_last:
            fusedact.group_norm(torch.randn(1, 4, 256, 256).to(memory_format=format), 2, activation="silu")
    assert ["vector pass" in call.reason for call in log] == [True, False]


@pytest.mark.usefixtures("by_default")
def test_a_blocks_rows_are_those_of_its_hidden_layer():
    block = fusedact.nn.FusedMLP(4, 512, activation=lambda z: z * z.sin())
    with fusedact.record() as log:
        block(torch.randn(512, 4))
    assert "one vector pass" in log[0].reason


@pytest.mark.usefixtures("by_default")
def test_a_wrong_kernel_never_serves(monkeypatch):
    write = walk.Row.write
    monkeypatch.setattr(walk.Row, "write", lambda row, piece, values: write(row, piece, [x * 1.01 for x in values]))
    with pytest.warns(RuntimeWarning, match="does not match PyTorch"):
        assert gating().endswith("finished in place")


@pytest.mark.usefixtures("by_default")
def test_an_unresolved_symbol_leads_to_pytorchs_ops(monkeypatch):
    text = "declare void @nowhere()\ndefine void @kernel() {\ncall void @nowhere()\nret void\n}"
    monkeypatch.setattr(launch.Source, "text", lambda _: text)
    with pytest.warns(RuntimeWarning, match="llvmlite could not compile .* symbols"):
        assert gating().endswith("finished in place")


@pytest.mark.usefixtures("by_default")
def test_a_missing_instruction_set_leads_to_pytorchs_ops(monkeypatch):
    monkeypatch.setattr("llvmlite.binding.get_host_cpu_features", lambda: {"avx2": True})
    with pytest.warns(RuntimeWarning, match="the processor lacks fma"):
        assert gating().endswith("finished in place")


@jit
def _bent(z):
    return z * (z > 0) + tl.minimum(0.0, z) * tl.sigmoid(z)


@jit
def _bent_backward(dy, z):
    gate = tl.sigmoid(z)
    return dy * tl.where(z > 0, 1.0, gate * (1.0 + z * (1.0 - gate)))


@jit
def _beyond_a_cpu(z):
    return z + 0 * tl.arange(0, 1)


@pytest.mark.usefixtures("by_default")
@pytest.mark.parametrize(("forward", "is_compiled"), [(_bent, True), (_beyond_a_cpu, False)], ids=["plain", "beyond"])
def test_a_users_triton_function(forward, is_compiled):
    def reference(z):
        return torch.where(z > 0, z, F.silu(z))

    try:
        fusedact.register_activation("bent", reference=reference, forward=forward, backward=_bent_backward)
        assert ("vector pass" in gating(activation="bent", reference=reference)) == is_compiled
    finally:
        del TABLE["bent"]


def mobile_block(groups):
    return nn.Sequential(nn.Conv2d(32, 32, 3, padding=1, groups=groups), nn.BatchNorm2d(32), nn.Hardswish(inplace=True))


@pytest.mark.usefixtures("by_default")
@pytest.mark.parametrize(
    ("groups", "side", "routes"), [(32, 64, ["library"] * 2), (32, 8, ["unfused"] * 2), (4, 64, ["unfused", "library"])]
)
def test_fuse_takes_a_bare_depthwise_convolution_where_its_kernel_wins(groups, side, routes):
    plain = mobile_block(groups).double()
    model, x = fusedact.fuse(copy.deepcopy(plain).float()), torch.randn(2, 32, side, side)
    with fusedact.record() as log:
        ours = evaluate(model, {"input": x}, exact_noise)
    exact = evaluate(plain, {"input": x}, exact_noise, dtype=torch.float64)
    torch.testing.assert_close(
        (ours, model.state_dict()), (exact, plain.state_dict()), check_dtype=False, atol=2e-5, rtol=0
    )
    assert [call.route for call in log] == routes and ("depthwise vector kernel" in log[0].reason) == (
        routes[0] == "library"
    )
    assert [chain.pattern for chain in fusedact.explain(model).fused] == ["conv2d", "batch_norm + hardswish"]
    with fusedact.options(route="library"), fusedact.record() as log:
        model(x)
    assert [call.route for call in log] == ["library"] * 2


@pytest.mark.usefixtures("by_default")
@pytest.mark.parametrize(
    ("format", "side", "wins"),
    [(torch.contiguous_format, 64, True), (torch.contiguous_format, 8, False), (torch.channels_last, 64, False)],
    ids=str,
)
def test_fuse_takes_a_bare_1x1_convolution_where_its_kernel_wins(format, side, wins, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    plain = nn.Sequential(nn.Conv2d(32, 64, 1), nn.AvgPool2d(2), nn.Conv2d(64, 4, 3)).double()
    model, x = fusedact.fuse(copy.deepcopy(plain).float()), torch.randn(2, 32, side, side).to(memory_format=format)
    with fusedact.record() as log:
        ours = evaluate(model, {"input": x}, exact_noise)
    exact = evaluate(plain, {"input": x}, exact_noise, dtype=torch.float64)
    torch.testing.assert_close(ours, exact, check_dtype=False, atol=2e-5, rtol=0)
    assert ["1x1 vector kernel" in call.reason for call in log] == [wins]


def test_explain_says_what_llvmlite_would_add(monkeypatch):
    assert "llvmlite" not in str(fusedact.explain(mobile_block(32)))
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    monkeypatch.setattr(target, "HOST", target._find())
    assert "`pip install llvmlite` would add" in str(fusedact.explain(mobile_block(32)))
    assert "vector" not in gating()


def test_a_launch_keeps_its_code_when_another_threads_replaces_it_in_the_cache(vector, monkeypatch):
    def compiled(source):
        loaded = compiler.load(source.text(), source.target)
        libraries.append(weakref.ref(loaded.library))
        return loaded

    libraries, x, y = [], torch.randn(4), torch.zeros(4)
    monkeypatch.setattr(launch, "compiled", compiled)
    kernel = launch.Launch(lambda task, _, x, y: y.store(x.load(4)), (), tasks=1, elements=4, writes=1)
    kernel(x, y)
    assert libraries[-1]() is not None and torch.equal(x, y)


def test_an_input_keeps_its_copy_on_write_mark(vector):
    if not hasattr(torch.Tensor, "const_data_ptr"):
        pytest.skip("this PyTorch cannot read an address without asking to write")
    x = torch.randn(20)
    kernel = launch.Launch(lambda task, _, x, y: y.store(x.load(4)), (), tasks=1, elements=4, writes=1)
    lazy, y = torch._lazy_clone(x), torch.zeros(4)
    kernel(lazy, y)
    assert torch._C._is_cow_tensor(lazy) and torch.equal(y, x[:4])


def undefined_symbols(elf):
    (start,), (size, count) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<HH", elf, 0x3A)
    sections = [struct.unpack_from("<IIQQQQI", elf, start + size * index) for index in range(count)]
    ((*_, offset, length, strings),) = [section for section in sections if section[1] == 2]  # the symbol table
    symbols = struct.iter_unpack("<IBBHQQ", elf[offset : offset + length])
    names = [sections[strings][4] + name for name, _, _, section, *_ in symbols if name and not section]
    return [elf[name : elf.index(0, name)].decode() for name in names]


PLATFORMS = {
    "AVX-512": (target.AVX512, "x86_64-unknown-linux-gnu"),
    "AVX2": (target.AVX2, "x86_64-unknown-linux-gnu"),
    "Arm": (target.NEON, "aarch64-unknown-linux-gnu"),
    "Windows": (target.AVX2, "x86_64-pc-windows-msvc-elf"),  # llvmlite loads ELF there too
}


def test_a_call_of_the_c_library_is_seen():
    text = "define float @kernel(float %x) {\n%y = call float @llvm.sin(float %x)\nret float %y\n}"
    assert undefined_symbols(compiler.machine_code(text, *PLATFORMS["Arm"])) == ["sinf"]


@pytest.mark.slow
@pytest.mark.parametrize("platform", PLATFORMS)
def test_every_kernel_compiles_with_no_symbol_to_resolve(vector, platform):
    def run(op, dtype, **more):
        given = calls.arguments(op, **more)
        given |= {name: tensor.to(dtype) for name, tensor in calls.leaves(given).items()}
        calls.ours(op)(**given).sum().backward()

    for name in set(UNPARAMETERISED):
        fusedact.apply_activation(torch.ones(3), name)
    for op in "gated_activation", "batch_norm", "rms_norm", "linear_cross_entropy":
        for dtype in torch.float16, torch.bfloat16:
            run(op, dtype, activation="gelu")
    for format, dtype in (torch.contiguous_format, torch.float16), (torch.channels_last, torch.float32):
        x, filters = torch.ones(2, 16, 9, 9).to(dtype, memory_format=format), torch.ones(16, 1, 7, 7, dtype=dtype)
        fusedact.depthwise_conv2d(x.requires_grad_(), filters.requires_grad_(), stride=2).sum().backward()
        fusedact.conv2d(x.contiguous(), torch.ones(3, 16, 1, 1, dtype=dtype, requires_grad=True)).sum().backward()

    instructions, triple = PLATFORMS[platform]
    sources = {source._replace(target=instructions) for source in vector.vector_launches}
    assert len({source.kernel for source in sources}) == 8
    for source in sources:
        assert not undefined_symbols(compiler.machine_code(source.text(), instructions, triple)), source


_FORKING = """
import os, torch, fusedact
def gating(activation):
    gate = torch.randn(512, 512)
    with fusedact.record() as calls:
        y = fusedact.gated_activation(gate, gate, activation=activation)
    assert "vector pass" in calls[0].reason and torch.allclose(y, getattr(torch, activation)(gate) * gate, atol=1e-5)
torch.set_num_threads(2)
gating("tanh")
if (child := os.fork()) == 0:
    torch.set_num_threads(1)  # as a DataLoader's worker does, since OpenMP's threads stay behind
    gating("tanh"), gating("sigmoid")
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
gating("sin")
"""


@pytest.mark.slow
@pytest.mark.usefixtures("by_default")
def test_a_forked_process_runs_old_kernels_and_compiles_new_ones():
    subprocess.run([sys.executable, "-c", _FORKING], cwd=ROOT, check=True, timeout=120)
