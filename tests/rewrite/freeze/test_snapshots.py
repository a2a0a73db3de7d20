"""A frozen model follows every change to its weights, and leaves their storage as usable as it was."""

import copy
import gc
import io
import sys
import threading

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import fusedact
from fusedact import compat
from fusedact.dispatch import dispatch
from fusedact.rewrite.freeze import plans
from fusedact.rewrite.freeze.snapshot import Snapshot
from tests.rewrite.compare import TOLERANCE, on_routes, trained, twins
from tests.rewrite.freeze.models import LINEAR, NEW, assert_repeats, frozen, image, needs_onednn, operators, trunk, unit

pytestmark = [needs_onednn, on_routes("auto")]  # a frozen layer runs on oneDNN at any size


@pytest.fixture(autouse=True)
def _inference(processor):
    with torch.no_grad():
        yield


def dense():
    return nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 128), nn.Tanh()).eval()


def convolutional():
    return trained(nn.Sequential(*unit(), *unit())).to(memory_format=torch.channels_last)


MODELS = {"linear": (dense, lambda: torch.randn(64, 128)), "conv2d": (convolutional, image)}


def fused_adamw_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.AdamW(model.parameters(), lr=0.01, fused=True).step()


def edit_one_element(model):
    weight = model[0].weight.data
    weight[(1,) * weight.dim()] += 3


def edit_through_numpy(model):
    model[0].weight.detach().numpy()[...] *= -1


def view_transposed(model):
    model[0].weight.data = model[0].weight.data.transpose(0, 1)


def swap_weights(model):
    first, second = model[0].weight, model[len(model) // 2].weight
    first.data, second.data = second.data, first.data


def gather_again(model):
    """As FSDP does at every call."""
    weight = model[0].weight
    values, size = -weight, weight.untyped_storage().nbytes()
    weight.untyped_storage().resize_(0)
    weight.untyped_storage().resize_(size)
    weight.data.copy_(values)


def share_and_edit(model):
    model.share_memory()[0].weight.data.neg_()


CHANGES = [
    fused_adamw_step,
    edit_one_element,
    edit_through_numpy,
    view_transposed,
    swap_weights,
    gather_again,
]


def assert_follows(fused, plain, x, change):
    assert_repeats(fused, plain, x)
    before = plain(x)
    change(fused), change(plain)
    assert not torch.allclose(plain(x), before, **TOLERANCE)
    assert_repeats(fused, plain, x)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", MODELS)
def test_a_change_that_leaves_the_version_alone(kind, change):
    model, input = MODELS[kind]
    fused, plain = twins(model(), freeze=True)
    assert_follows(fused, plain, x := input(), change)
    assert operators(fused, x).count(LINEAR if kind == "linear" else NEW) == 2


@pytest.mark.parametrize("how", ["a new parameter", "data"])
def test_a_head_cut_down_to_fewer_classes(how):
    fused, plain = twins(nn.Sequential(nn.Linear(2048, 10, bias=False), nn.Sigmoid()).eval(), freeze=True)
    x = torch.randn(128, 2048)
    assert LINEAR in operators(fused, x)
    for head in (fused[0], plain[0]):
        if how == "data":
            head.weight.data = head.weight.data[:4]
        else:
            head.weight = nn.Parameter(head.weight[:4])
    assert fused(x).shape == (128, 4)
    assert_repeats(fused, plain, x)


def test_statistics_that_batch_norm_updates_itself():
    batch = image() + 2
    assert_follows(*frozen(unit()), image(), lambda model: (model[1].train()(batch), model.eval()))


@torch.inference_mode()
def test_weights_made_and_edited_in_inference_mode():
    assert_follows(*frozen(unit()), image(), lambda model: model[1].running_mean.add_(1))


def in_unmarkable_memory(model, memory, folder):
    if memory == "shared":
        return model.share_memory()
    if memory == "numpy":
        state = {name: torch.from_numpy(tensor.numpy()) for name, tensor in model.state_dict().items()}
    else:  # as safetensors loads them
        torch.save(model.state_dict(), folder / "weights.pt")
        state = torch.load(folder / "weights.pt", mmap=True)
    model.load_state_dict(state, assign=True)
    return model


@pytest.mark.parametrize("change", [fused_adamw_step, edit_one_element, share_and_edit])
@pytest.mark.parametrize("memory", ["mapped", "shared", "numpy"])
@pytest.mark.parametrize("kind", MODELS)
def test_only_mapped_weights_move_and_get_a_snapshot(kind, memory, change, tmp_path):
    plain, x = (make() for make in MODELS[kind])
    fused = fusedact.fuse(in_unmarkable_memory(copy.deepcopy(plain), memory, tmp_path), freeze=True)
    assert not compat.mark_copy_on_write(fused[0].weight)
    assert_follows(fused, plain, x, change)
    has_snapshot = memory == "mapped" and change is not share_and_edit and sys.platform == "linux"
    assert operators(fused, x).count(LINEAR if kind == "linear" else NEW) == 2 * has_snapshot


@pytest.mark.parametrize("memory", ["mapped", "shared mapping", "numpy"])
def test_an_earlier_alias_of_foreign_memory_still_edits_the_model(memory, tmp_path):
    fused, plain = twins(dense(), freeze=True)
    values = fused[0].weight.detach()
    if memory == "numpy":
        alias = values.numpy().copy()
        fused[0].weight.data = torch.from_numpy(alias)
    else:
        values.numpy().tofile(path := str(tmp_path / "weight"))
        mapped, alias = (torch.from_file(path, memory != "mapped", values.numel()).view(128, 128) for _ in range(2))
        fused[0].weight.data, alias = mapped, mapped if memory == "mapped" else alias
    assert_repeats(fused, plain, x := torch.randn(64, 128))
    alias[77, 3] += 3
    plain[0].weight[77, 3] += 3
    assert_repeats(fused, plain, x)


@pytest.mark.parametrize("first_call", [False, True], ids=["a later call", "the first call"])
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_a_write_that_overlaps_a_call(kind, mapped, first_call, tmp_path):
    plain, x = (make() for make in MODELS[kind])
    fused = in_unmarkable_memory(copy.deepcopy(plain), "mapped", tmp_path) if mapped else copy.deepcopy(plain)
    fusedact.fuse(fused, freeze=True)
    if not first_call:
        fused(x), fused(x)
    halfway, resume = threading.Event(), threading.Lock()

    def write():  # as an op does: it asks for the memory once, and stays at one instruction until it is done
        values = fused[0].weight.data.numpy()
        values[:2] *= -1
        halfway.set()
        with resume:
            values[2:] *= -1

    writer = threading.Thread(target=write)
    with resume:
        writer.start()
        halfway.wait()
        for _ in range(3):
            fused(x)
    writer.join()
    plain[0].weight.neg_()
    assert_repeats(fused, plain, x)
    assert not any("reorder" in name for name in operators(fused, x))


@pytest.mark.slow
@pytest.mark.parametrize("mapped", [False, True])
def test_lora_merged_into_the_weights(mapped, tmp_path):
    peft = pytest.importorskip("peft")

    def merge(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["0", "2"], init_lora_weights=False)
        peft.get_peft_model(model, config).merge_and_unload().eval()

    plain = dense()
    fused = in_unmarkable_memory(copy.deepcopy(plain), "mapped", tmp_path) if mapped else copy.deepcopy(plain)
    assert_follows(fusedact.fuse(fused, freeze=True), plain, x := torch.randn(64, 128), merge)
    assert operators(fused, x).count(LINEAR) == 2


def test_one_snapshot_does_not_hide_a_change_from_another():
    first, plain = frozen(unit())
    second = fusedact.fuse(nn.Sequential(*first).eval(), freeze=True)
    first(x := image()), second(x)
    edit_one_element(first), edit_one_element(plain)
    assert_repeats(first, plain, x)
    assert_repeats(second, plain, x)


@pytest.mark.parametrize("kind", MODELS)
def test_only_a_request_to_write_costs_a_new_snapshot(kind):
    model, input = MODELS[kind]
    fused, x = fusedact.fuse(model(), freeze=True), input()
    addresses = [parameter.data_ptr() for parameter in fused.parameters()]

    def packs():
        return any("reorder" in name for name in operators(fused, x))

    fused(x[:1])  # a linear layer so small is not packed, and planning its call asks for the weight's address
    fused(x)
    fused(x[:1]), copy.deepcopy(fused), [parameter.sum() for parameter in fused.parameters()]
    assert not packs()
    torch.save(fused.state_dict(), io.BytesIO())
    assert packs() and not packs()
    assert [parameter.data_ptr() for parameter in fused.parameters()] == addresses


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def snapshots():
    return sum(type(each) is Snapshot for each in gc.get_objects())


def test_unfuse_leaves_no_mark_on_the_weights():
    fused, _ = frozen(unit())
    fused(image())
    weight = fused[0].weight
    assert compat.is_copy_on_write(weight)
    fusedact.unfuse(fused)
    gc.collect()
    assert not compat.is_copy_on_write(weight) and not vars(weight.untyped_storage())


@pytest.mark.parametrize("unfused", [False, True])
@pytest.mark.parametrize("grow", [lambda w: w.resize_(130, 128), lambda w: w.resize_as_(torch.empty(130, 128))])
def test_a_weight_that_grows_stays_whole(grow, unfused):
    fused = fusedact.fuse(dense().requires_grad_(False), freeze=True)
    fused(torch.randn(64, 128))
    weight, before = fused[2].weight, fused[2].weight.clone()
    if unfused:
        fusedact.unfuse(fused)
    grow(weight)[128:] = 1
    torch.save(fused.state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()))["2.weight"]
    assert torch.equal(saved, torch.cat([before, torch.ones(2, 128)]))


def assign_halves(model):
    model.load_state_dict({name: value.bfloat16() for name, value in model.state_dict().items()}, assign=True)


@pytest.mark.parametrize("replace", [nn.Module.bfloat16, assign_halves, lambda model: model.to("meta")])
@pytest.mark.parametrize("kind", MODELS)
def test_old_weights_and_their_snapshots_are_freed_without_another_call(kind, replace, no_collector):
    model, x = (make() for make in MODELS[kind])
    before = snapshots()
    fusedact.fuse(model, freeze=True)
    model(x), model(x), model(x[:1])
    assert snapshots() == before + 2
    old = [StorageWeakRef(parameter.untyped_storage()) for parameter in model.parameters()]
    replace(model)
    assert all(storage.expired() for storage in old) and snapshots() == before


def test_a_deleted_model_is_freed_without_the_collector(no_collector):
    model = fusedact.fuse(trunk().eval().to(memory_format=torch.channels_last), freeze=True)
    with torch.no_grad():
        model(x := image()), model(x)
    storages = [StorageWeakRef(parameter.untyped_storage()) for parameter in model.parameters()]
    alive = snapshots()
    del model
    assert all(storage.expired() for storage in storages) and snapshots() == alive - 5


@pytest.mark.parametrize("afterwards", [lambda model: torch.save(model, io.BytesIO()), fusedact.unfuse])
def test_a_cuda_graph_keeps_the_weight_that_it_captured(afterwards, monkeypatch):
    read = []

    def noting(layer, activation, operands):
        read.append(StorageWeakRef(operands[1].untyped_storage()))
        return dispatch(layer, activation, operands)

    monkeypatch.setattr(plans, "dispatch", noting)
    fused, x = fusedact.fuse(trained(unit()), freeze=True), image().contiguous()  # unpacked, as on a GPU
    fused(x), fused(x)
    with monkeypatch.context() as capturing:
        capturing.setattr(torch.cuda, "is_initialized", lambda: True)
        capturing.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        fused(x)
    captured = read[-1]
    afterwards(fused)
    fused(x)
    gc.collect()
    assert not captured.expired()
    del fused
    gc.collect()
    assert captured.expired()
