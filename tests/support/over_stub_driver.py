"""What the CUDA driver receives from Triton's real launcher. test_launcher.py runs this in a process of its own."""

import gc
import inspect
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context

import pytest
import torch
import triton
import triton.language as tl
from triton import knobs
from triton.backends.nvidia import driver as backend
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

import fusedact
from benchmarks.stub_driver import H100, StubDriver
from fusedact.bench.case import convolution, linear
from fusedact.cli.check import cases
from fusedact.errors import KernelFailure
from fusedact.policy.device import stand_in
from fusedact.triton_kernels.common import direct
from fusedact.triton_kernels.common import launch as launch_module
from fusedact.triton_kernels.common.descriptors import Geometry
from fusedact.triton_kernels.common.launch import Launch
from fusedact.triton_kernels.matmul.pingpong import async_load, async_store

pytestmark = pytest.mark.filterwarnings("error:fusedact")  # a fallback would hide a broken direct call
CPU = torch.device("cpu")


@pytest.fixture(scope="session")
def stub():
    return StubDriver()


@pytest.fixture
def seen(stub, monkeypatch):
    monkeypatch.setattr(launch_module, "_warned", False)
    with stub.watch() as launches:
        yield launches


@triton.jit
def copy_kernel(source, absent, shifts, target, scale):
    target.store([0, 0], (source.load([0, 0]) * scale + tl.load(shifts[0])).to(target.dtype))


@gluon.jit
def gluon_kernel(source, absent, shifts, target, scale):
    block = gl.allocate_shared_memory(source.dtype, source.block_shape, source.layout)
    loaded = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(loaded, count=1)
    mbarrier.expect(loaded, source.block_type.nbytes)
    async_load(source, [0, 0], loaded, block)
    mbarrier.wait(loaded, 0)
    async_store(target, [0, 0], block)
    tma.store_wait(0)


@triton.jit
def scratch_kernel(ptr):
    descriptor = tl.make_tensor_descriptor(ptr, [32, 64], [64, 1], [32, 64])
    descriptor.store([0, 0], descriptor.load([0, 0]) + 1)


def plan_copy(kernel=copy_kernel):
    """The two descriptors differ in geometry and dtype, and are named in another order than the kernel's."""
    layout = gl.NVMMASharedLayout(64, 16, rank=2) if kernel is gluon_kernel else None
    source, target = Geometry((32, 64), (64, 1), (32, 64), layout), Geometry((16, 72), (128, 1), (32, 64), layout)
    return Launch(kernel, (3, 2), 0.5, descriptors={"target": target, "absent": source, "source": source})


def copy_tensors(target_dtype=torch.float32):
    return torch.empty(32, 64).half(), None, (torch.empty(1), None), torch.empty(16, 128, dtype=target_dtype)


def through_jit(launch, tensors):
    launch._through_jit(CPU, tensors)


def address(parameter):
    """Of a pointer, or of one of the stub's tensor maps."""
    return int.from_bytes(parameter[:8], "little")


@contextmanager
def python_calls():
    """The files of the Python functions that run."""
    files = set()
    sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename))
    try:
        yield files
    finally:
        sys.setprofile(None)


def moved(tensors):
    """Tensors of the same layouts at other addresses, and another value for a number such as a norm's eps."""
    if isinstance(tensors, float):
        return tensors / 2
    if isinstance(tensors, tuple):
        return tuple(map(moved, tensors))
    return None if tensors is None else torch.empty_strided(tensors.shape, tensors.stride(), dtype=tensors.dtype)


@pytest.fixture
def compared(seen, monkeypatch):
    """Follows each launch with a direct call and a call of the JIT on other tensors. It lists the kernels' names."""
    names, call = [], Launch.__call__

    def compare(launch, device, *tensors):
        call(launch, device, *tensors)
        others = moved(tensors)
        call(launch, device, *others)
        with python_calls() as files:
            call(launch, device, *others)
        through_jit(launch, others)
        first, new_addresses, same_addresses, jit = seen[-4:]
        assert new_addresses == same_addresses == jit != first
        assert [file for file in files if "/triton/" in file] == []
        names.append(jit.name)

    monkeypatch.setattr(Launch, "__call__", compare)
    with stand_in("cpu", H100._replace(multiprocessors=2)), fusedact.options(route="triton"):
        yield names


def train(case, dtype=torch.bfloat16):
    tensors = {name: tensor.requires_grad_() for name, tensor in case.tensors(CPU, dtype).items()}
    y = case.fused(**tensors)
    y.backward(torch.empty_like(y))


def test_a_layer_sends_the_jits_bytes(stub, compared):
    before = stub.tensor_maps
    train(linear("", 256, 64, 256, "relu"))
    assert compared[:2] == ["matmul_tma", "pointwise_kernel"] and stub.tensor_maps > before


@pytest.mark.parametrize(("kernel", "dtype"), [(copy_kernel, torch.float32), (gluon_kernel, torch.float16)])
def test_descriptors_send_the_jits_bytes(compared, seen, kernel, dtype):
    source, _, _, target = tensors = copy_tensors(dtype)
    plan_copy(kernel)(CPU, *tensors)
    maps = [parameter for parameter in seen[0].parameters if len(parameter) == 128]
    assert list(map(address, maps)) == [source.data_ptr(), target.data_ptr()] and seen[0].grid == (3, 2, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [*cases(gpu=False), convolution("1x1", 16, 28, 24, 144, 1, 1, "relu6", channels_last=False)],
    ids=lambda case: case.name,
)
def test_every_op_sends_the_jits_bytes(compared, case):
    train(case)
    assert compared


@pytest.mark.slow
def test_a_folded_batch_norm_sends_the_jits_bytes(compared):
    model = torch.nn.Sequential(torch.nn.Linear(8, 130), torch.nn.BatchNorm1d(130), torch.nn.ReLU()).eval()
    with torch.no_grad():
        fusedact.fuse(model)(torch.ones(5, 8))
    assert compared[0] == "fold_kernel"


@pytest.mark.slow
@pytest.mark.parametrize("transposed", [(False, True), (True, False)])
@pytest.mark.parametrize("sizes", [(2, 136, 72, 8), (1, 512, 520, 264)])
def test_batched_and_transposed_maps_are_within_the_drivers_limits(compared, sizes, transposed):
    batches, M, N, K = sizes
    a = torch.empty(batches, K, M).mT if transposed[0] else torch.empty(batches, M, K)
    b = torch.empty(batches, N, K).mT if transposed[1] else torch.empty(batches, K, N)
    fusedact.matmul(a.half(), b.half(), activation="relu")
    assert compared == ["matmul_tma"]


@pytest.mark.parametrize(
    ("fault", "rule"),
    [
        ({"address": 8}, "address % 16"),
        ({"shape": [0, 64]}, r"shape\[i\] >= 1"),
        ({"shape": [2**32 + 1, 64]}, r"shape\[i\] <= "),
        ({"strides": [68, 1]}, r"strides\[i\] % 16"),
        ({"strides": [2**39, 1]}, r"strides\[i\] < "),
        ({"box": [512, 64]}, "<= 256"),
        ({"box": [32, 4]}, "row_bytes % 16"),
        ({"box": [32, 128]}, "swizzle_bytes"),
    ],
)
def test_the_stub_refuses_a_map_beyond_the_limits(stub, fault, rule):
    utils = triton.runtime.driver.active.utils
    fill = getattr(utils, "fill_tma_descriptor_tiled", None) or utils.fill_tma_descriptor

    def encode(address=1024, box=(32, 64), shape=(32, 64), strides=(64, 1)):
        swizzle_128_bytes, itemsize, float16, zero_padding = 3, 2, 6, 0
        fill(address, swizzle_128_bytes, itemsize, float16, box, shape, strides, zero_padding)

    encode()
    with pytest.raises(RuntimeError, match=rule):
        encode(**fault)


def test_a_geometry_that_tma_cannot_take_is_a_kernel_failure(seen):
    geometry = Geometry((32, 60), (60, 1), (32, 64))
    with pytest.raises(KernelFailure, match="16-byte aligned"):
        Launch(copy_kernel, (1,), 0.5, descriptors={"source": geometry, "target": geometry})(CPU, *copy_tensors())
    assert not seen


def test_only_a_new_address_is_encoded(stub, seen):
    launch, tensors = plan_copy(), copy_tensors()
    launch(CPU, *tensors)
    before = stub.tensor_maps
    launch(CPU, *tensors)
    assert stub.tensor_maps == before
    launch(CPU, moved(tensors[0]), *tensors[1:])
    assert stub.tensor_maps == before + 1


def test_one_address_has_a_map_for_each_geometry(seen):
    launch, memory = plan_copy(), torch.empty(16, 128)
    tensors = memory.view(torch.float16), None, (memory, None), memory
    launch(CPU, *tensors)
    launch(CPU, *tensors)
    assert seen[0] == seen[1]


def test_the_kept_maps_are_bounded_and_hold_no_tensor(stub):
    launch, tensors = plan_copy(), copy_tensors()
    memory = torch.empty(8 * direct.MAX_TENSOR_MAPS + 4096, dtype=torch.float16)
    launch(CPU, *tensors)
    for start in range(0, 8 * direct.MAX_TENSOR_MAPS + 8, 8):
        launch(CPU, memory[start:], *tensors[1:])
    assert direct.encoded.cache_info().currsize == direct.MAX_TENSOR_MAPS
    references = [weakref.ref(tensor) for tensor in (memory, tensors[0], tensors[2][0], tensors[3])]
    del memory, tensors
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_each_launch_takes_the_current_stream(stub, seen, monkeypatch):
    """That is also how a CUDA graph captures it."""
    launch, tensors = plan_copy(), copy_tensors()
    for stream in (7, 0, 2**40):
        monkeypatch.setattr(stub.current, "stream", stream)
        launch(CPU, *tensors)
    assert [each.stream for each in seen] == [7, 0, 2**40]


@pytest.fixture
def cuda(stub, monkeypatch):
    """Hands PyTorch's current device to the stub, so that launches can name CUDA devices."""

    @contextmanager
    def on_device(index):
        previous = stub.current.device
        stub.set_device(index)
        yield
        stub.set_device(previous)

    monkeypatch.setattr(launch_module, "current_cuda_device", lambda: stub.current.device)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: stub.current.device)
    monkeypatch.setattr(torch.cuda, "set_device", stub.set_device)
    monkeypatch.setattr(torch.cuda, "device", on_device)
    return [torch.device("cuda", index) for index in range(2)]


def test_each_device_has_its_own_kernel_and_stream(stub, seen, cuda, monkeypatch):
    monkeypatch.setattr(triton.runtime.driver.active, "get_current_stream", lambda device: 100 + device)
    launch, tensors = plan_copy(), copy_tensors()
    for device in cuda * 2:
        launch(device, *tensors)
    assert seen[:2] == seen[2:] and seen[0].function != seen[1].function
    assert [each.stream for each in seen] == [100, 101, 100, 101] and stub.current.device == 0


def test_threads_without_a_context_send_their_own_tensors(stub, seen, cuda):
    launch, tensors = plan_copy(), copy_tensors()
    launch(cuda[0], *tensors)
    sources = {stream: torch.empty(200, 32, 64).half() for stream in range(1, 5)}

    def work(stream):
        stub.current.stream = stream
        for source in sources[stream]:
            launch(cuda[0], source, *tensors[1:])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, sources))
    for stream, batch in sources.items():
        sent = [address(each.parameters[0]) for each in seen if each.stream == stream]
        assert sent == [source.data_ptr() for source in batch]


@pytest.mark.parametrize("name", ["launch_enter_hook", "launch_exit_hook"])
@pytest.mark.parametrize("chained", [True, False])
def test_a_profiler_that_starts_later_sees_every_launch(seen, monkeypatch, name, chained):
    launch, tensors, names = plan_copy(), copy_tensors(), []
    launch(CPU, *tensors)

    def hook(metadata):
        names.append(metadata.get()["name"])

    if chained:
        monkeypatch.setattr(getattr(knobs.runtime, name), "calls", [hook])
    else:
        monkeypatch.setattr(knobs.runtime, name, hook)
    launch(CPU, *tensors)
    assert names == ["copy_kernel"] and seen[0] == seen[1]


def test_a_kernel_that_needs_scratch_memory_gets_its_own_each_time(seen):
    launch, tensor, buffers = Launch(scratch_kernel, (1,)), torch.empty(32, 64), []

    def allocate(size, alignment, stream):
        buffers.append(torch.empty(size, dtype=torch.uint8))
        return buffers[-1]

    context = copy_context()
    context.run(triton.set_allocator, allocate)
    for _ in range(3):
        context.run(launch, CPU, tensor)
    assert [address(each.parameters[-2]) for each in seen] == [buffer.data_ptr() for buffer in buffers]


def _without_the_wrappers_name(monkeypatch):
    monkeypatch.delattr(backend, "wrap_handle_tensordesc")
    return "wrap_handle_tensordesc"


def _with_a_wrapper_that_sends_more(monkeypatch):
    wrap = backend.wrap_handle_tensordesc
    monkeypatch.setattr(backend, "wrap_handle_tensordesc", lambda send, *rest: wrap(lambda *a: send(*a, 0), *rest))
    return "does not end with the kernel's arguments"


def _with_a_buffer_of_its_own(monkeypatch):
    wrap, buffer = backend.wrap_handle_tensordesc, torch.empty(1)
    monkeypatch.setattr(backend, "wrap_handle_tensordesc", lambda send, *rest: wrap(lambda *a: send(buffer, *a), *rest))
    return "passes a Tensor of its own"


def _with_python_under_the_wrapper(monkeypatch):
    for compiled in copy_kernel.device_caches[0][0].values():
        wrapper = compiled.run.launch
        c_launch = inspect.getclosurevars(wrapper).nonlocals["launcher"]
        cell = wrapper.__closure__[wrapper.__code__.co_freevars.index("launcher")]
        monkeypatch.setattr(cell, "cell_contents", lambda *sent, send=c_launch: send(*sent))
    return "not a C function"


def _with_a_compiled_kernel_that_has_no_run(monkeypatch):
    class Renamed:
        def __getitem__(self, grid):
            return lambda *arguments: self.run(*arguments)

    run = copy_kernel.run
    monkeypatch.setattr(copy_kernel, "run", lambda *args, **kwargs: run(*args, **kwargs) and Renamed())
    return "no attribute 'run'"


def _without_the_launch_hooks(monkeypatch):
    monkeypatch.setattr("fusedact.triton_kernels.common.hooks.runtime_knobs", object())
    return "launch_enter_hook"


@pytest.mark.parametrize(
    "change_triton",
    [
        _without_the_wrappers_name,
        _with_a_wrapper_that_sends_more,
        _with_a_buffer_of_its_own,
        _with_python_under_the_wrapper,
        _with_a_compiled_kernel_that_has_no_run,
        _without_the_launch_hooks,
    ],
)
def test_another_triton_costs_only_speed_and_one_warning(seen, monkeypatch, change_triton):
    tensors = copy_tensors()
    through_jit(plan_copy(), tensors)
    cause = change_triton(monkeypatch)
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        for launch in [plan_copy(), plan_copy()] * 2:
            launch(CPU, *tensors)
    assert len(caught) == 1 and seen == seen[:1] * 5
