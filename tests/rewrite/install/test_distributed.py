"""Two gloo processes on the loopback interface. Each runs this file as a script."""

import copy
import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import fusedact
from tests.rewrite.compare import TOLERANCE, Gated, layer, llama, mlp, ops_of, resnet, resnet_ops, twins, with_lora
from tests.support.harness import ROOT

WORLD = 2


def check_training(wrapped, plain, expected):
    """Two steps on a shard of the batch each equal two unfused steps on the whole."""
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (wrapped, plain)]
    for batch in torch.randn(2, WORLD, 4, 8):
        with fusedact.record() as calls:
            wrapped(batch[dist.get_rank()]).square().mean().backward()
        assert ops_of(calls) == expected
        plain(batch).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in wrapped.parameters()]
    assert_close(whole, list(plain.parameters()), **TOLERANCE)


def blocks():
    return nn.Sequential(mlp(), Gated(), nn.RMSNorm(8), layer())


def data_parallel(mesh):
    fused, plain = twins(blocks())
    check_training(nn.parallel.DistributedDataParallel(fused), plain, ["mlp", "gated_mlp", "rms_norm", "linear"])
    fused, plain = twins(with_lora(Gated(), ["gate", "down"]))
    check_training(nn.parallel.DistributedDataParallel(fused), plain, ["lora_linear", "lora_down"])


def batch_norm_in_triton(mesh):
    """Each process has statistics of its own, so the unfused twin is distributed too."""
    for autocast, tolerance in [(False, TOLERANCE), (True, {"rtol": 0.02, "atol": 0.02})]:
        models = [nn.parallel.DistributedDataParallel(model) for model in twins(resnet())]
        batches = torch.randn(2, WORLD, 4, 3, 8, 8)[:, dist.get_rank()]
        with fusedact.testing.interpreted(), fusedact.options(route="triton"), fusedact.record() as calls:
            for model in models:
                optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
                for batch in batches:
                    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                        loss = model(batch).square().mean()
                    loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
            assert ops_of(calls) == resnet_ops() * len(batches)
        assert_close(*(model.state_dict() for model in models), **tolerance)


def fully_sharded(mesh):
    from torch.distributed.fsdp import fully_shard

    for fuse_first in (True, False):
        plain = blocks()
        model = copy.deepcopy(plain)
        if fuse_first:
            fusedact.fuse(model)
        for module in (model[0], model[1], model):
            fully_shard(module, mesh=mesh)
        if not fuse_first:
            fusedact.fuse(model)
        check_training(model, plain, ["mlp", "gated_mlp", "rms_norm", "linear"])
        check_training(fusedact.unfuse(model), plain, [])


def fine_tuned_by_accelerate(mesh):
    """Its default policy takes the class of the first decoder layer, and shards that class's instances."""
    from accelerate import Accelerator, FullyShardedDataParallelPlugin
    from accelerate.utils.fsdp_utils import fsdp2_prepare_model
    from torch.distributed.fsdp import FSDPModule

    # On a CPU, `prepare` would choose DDP whatever the plugin says. So this calls what it calls on a GPU.
    accelerator, outcomes = Accelerator(cpu=True), []
    batches = torch.randint(16, (3, WORLD, 2, 6))[:, dist.get_rank()]
    for is_fused in (False, True):
        model = with_lora(llama(layers=3), ["gate_proj", "down_proj"], layers_to_transform=[1])
        accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
        )
        model = fsdp2_prepare_model(accelerator, fusedact.fuse(model) if is_fused else model)
        optimizer, losses = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1.0), []
        with fusedact.record() as calls:
            for batch in batches:
                losses.append(model(batch, labels=batch).loss)
                losses[-1].backward()
                optimizer.step()
                optimizer.zero_grad()
        assert ({"gated_mlp", "lora_linear", "lora_down"} <= set(ops_of(calls))) == is_fused
        outcomes.append(([name for name, each in model.named_modules() if isinstance(each, FSDPModule)], losses))
    (expected_names, expected_losses), (names, losses) = outcomes
    assert names == expected_names and sum(name[-1:].isdigit() for name in names) == 3
    assert_close(losses, expected_losses, **TOLERANCE)


def language_model_loss(mesh):
    """A head that is sharded on its own is freed as soon as it has run, so it must compute its logits."""
    from torch.distributed.fsdp import fully_shard

    def sharded(model, *parts):
        return [fully_shard(module, mesh=mesh, reshard_after_forward=True) for module in (*parts, model)][-1]

    for wrap, logits, op in [
        (nn.parallel.DistributedDataParallel, True, "cross_entropy"),
        (nn.parallel.DistributedDataParallel, False, "linear_cross_entropy"),
        (sharded, False, "linear_cross_entropy"),
        (lambda model: sharded(model, model.lm_head), False, "cross_entropy"),
    ]:
        plain = llama(layers=1)
        model = wrap(fusedact.fuse(copy.deepcopy(plain), logits=logits))
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, plain)]
        for batch in torch.randint(16, (2, WORLD, 2, 6)):
            with fusedact.record() as calls:
                model(batch[dist.get_rank()], labels=batch[dist.get_rank()]).loss.backward()
            assert ops_of(calls)[-1] == op
            plain(batch.flatten(0, 1), labels=batch.flatten(0, 1)).loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
        assert_close(whole, list(plain.parameters()), **TOLERANCE)


def tensor_parallel(mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    x = torch.randn(4, 8)
    fused, plain = twins(nn.Sequential(*mlp(), nn.ReLU()))
    parallelize_module(fused, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    with fusedact.record() as calls, pytest.warns(UserWarning, match="no longer fused"):
        assert_close(fused(x) + 0, plain(x), **TOLERANCE)

    # With no hooks to give it away, each rank's product is a partial sum, which must not be activated.
    fused, plain = twins(layer())
    fused[0].weight = nn.Parameter(distribute_tensor(plain[0].weight.detach(), mesh, [Shard(1)]))
    fused[0].bias = nn.Parameter(distribute_tensor(plain[0].bias.detach(), mesh, [Replicate()]))
    with fusedact.record() as more:
        assert_close(fused(distribute_tensor(x, mesh, [Shard(1)])).full_tensor(), plain(x), **TOLERANCE)
    assert not calls and not more


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not dist.is_available(), reason="needs gloo and an interface named lo")
@pytest.mark.parametrize(
    "scenario",
    [
        "data_parallel",
        "batch_norm_in_triton",
        "fully_sharded",
        "fine_tuned_by_accelerate",
        "language_model_loss",
        "tensor_parallel",
    ],
)
def test_two_processes(scenario, tmp_path):
    if scenario in ("fine_tuned_by_accelerate", "language_model_loss"):
        pytest.importorskip("peft")
    command = [sys.executable, "-m", "tests.rewrite.install.test_distributed", scenario, str(tmp_path / "store")]
    options = {
        "env": {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        "cwd": ROOT,
    }
    ranks = [subprocess.Popen([*command, str(rank)], **options) for rank in range(WORLD)]
    try:
        assert [process.wait(timeout=300) for process in ranks] == [0] * WORLD
    finally:
        for process in ranks:
            process.kill()


if __name__ == "__main__":
    from torch.distributed.device_mesh import init_device_mesh

    name, store, rank = sys.argv[1:]
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), WORLD, int(rank))
    torch.manual_seed(0)
    with fusedact.options(route="library"):
        globals()[name](init_device_mesh("cpu", (WORLD,)))
    dist.barrier()
    dist.destroy_process_group()
