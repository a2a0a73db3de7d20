import contextlib
import os

# Triton's interpreter multiplies small tiles with numpy, whose threads would fight the other workers for the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fusedact
from fusedact import trust
from fusedact.backends.candidate import VECTOR, Name
from fusedact.backends.cpu import target
from fusedact.policy.cache import imposing
from fusedact.policy.device import describe, stand_in
from fusedact.policy.options import STATE
from fusedact.triton_kernels.common.launch import Launch
from tests.support import ptx
from tests.support.guards import guarded_launches
from tests.support.harness import CUDA, World

HOST = target.HOST


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _isolated(request, monkeypatch, tmp_path):
    torch.manual_seed(0)
    monkeypatch.setenv("FUSEDACT_CACHE_DIR", str(tmp_path / "tuning"))
    # Compiling takes time, and the in-place passes need their tests too. The world "vector" and slow tests have both.
    if request.node.get_closest_marker("slow") is None:
        monkeypatch.setattr(target, "HOST", "the vector kernels are switched off")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    # A cached plan keeps the thresholds that an earlier test patched. On a GPU, its launches also bypass Triton's JIT.
    STATE.epoch += 1
    with trust.required_on():  # the tests compare the kernels themselves, and count their launches
        yield


@pytest.fixture
def launches(monkeypatch):
    """The names of the Triton kernels launched so far, but for the one that adds up partial sums."""
    names, launch = [], Launch.__call__

    def noting(self, *args):
        # A card reruns the first call's code, where the interpreter would adapt to other dtypes or alignments.
        tensors = [getattr(leaf, "base", leaf) for leaf in tree_leaves(args[1:])]
        signature = [(t.dtype, t.data_ptr() % 16 == 0) if torch.is_tensor(t) else type(t) for t in tensors]
        assert vars(self).setdefault("signature", signature) == signature
        names.extend({self.kernel.__name__} - {"total_kernel"})
        return launch(self, *args)

    monkeypatch.setattr(Launch, "__call__", noting)
    return names


@pytest.fixture
def llvmlite(monkeypatch):
    """The vector kernels can run, where the default rules pick them."""
    if isinstance(HOST, str):
        pytest.skip(HOST)
    monkeypatch.setattr(target, "HOST", HOST)


@pytest.fixture
def vector(llvmlite):
    """The library route on the vector kernels, at every size, and with guard regions around their memory."""
    winner = Name("library", VECTOR, gradient_kernel=VECTOR, passes=VECTOR)
    with imposing(winner), _world("library", []) as world, guarded_launches() as world.vector_launches:
        yield world


@contextlib.contextmanager
def _world(kind, launches, without_a_gpu=fusedact.testing.interpreted):
    """The kinds are the routes, and "gpu-library": the library route as it runs where Triton can."""
    on_card = kind in ("triton", "gpu-library")
    route = kind.removeprefix("gpu-")
    if on_card:
        pytest.importorskip("triton")
    with contextlib.ExitStack() as stack:
        if on_card and CUDA:  # with as few SMs as the interpreter's card, the same sizes reach every kernel
            stack.enter_context(stand_in("cuda", describe(torch.device("cuda", 0))._replace(multiprocessors=4)))
        elif on_card:
            stack.enter_context(without_a_gpu())
        stack.enter_context(fusedact.options(route=route))
        yield World(route, "cuda" if on_card and CUDA else "cpu", on_card, launches)


@pytest.fixture
def triton(launches):
    """The Triton route: on the GPU if there is one, and otherwise interpreted with bounds checks."""
    with _world("triton", launches) as world:
        yield world


@pytest.fixture
def executor():
    """Skips a test where the PTX executor cannot run."""
    if (reason := ptx.obstacle()) is not None:
        pytest.skip(reason)


@pytest.fixture
def compiled(request, launches):
    """The Triton route as compiled: on the GPU if there is one, and otherwise for sm_90, in the PTX executor."""
    if not CUDA:
        request.getfixturevalue("executor")
    with _world("triton", launches, lambda: ptx.executed_for("sm_90")) as world:
        yield world


VECTOR_WORLD = pytest.param("vector", marks=pytest.mark.exhaustive)


def _any_world(request, launches):
    if request.param == "vector":
        yield request.getfixturevalue("vector")
    else:
        with _world(request.param, launches) as world:
            yield world


@pytest.fixture(params=["triton", "library", VECTOR_WORLD])
def fused(request, launches):
    yield from _any_world(request, launches)


@pytest.fixture(params=["triton", "gpu-library", "library", "unfused", VECTOR_WORLD])
def world(request, launches):
    yield from _any_world(request, launches)
