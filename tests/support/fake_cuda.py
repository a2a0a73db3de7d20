"""CUDA's autocast rules without a GPU: fake CUDA tensors have no values, but go through the real dispatcher."""

import contextlib

import torch
from torch._subclasses import FakeTensorMode


@contextlib.contextmanager
def fake_cuda_autocast(dtype=torch.bfloat16):
    """New tensors are fake and on "cuda". `torch.autocast` would switch itself off on a machine without a GPU."""
    before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", dtype)
    try:
        with FakeTensorMode(), torch.device("cuda"):
            yield
    finally:
        torch.clear_autocast_cache()
        torch.set_autocast_enabled("cuda", before[0])
        torch.set_autocast_dtype("cuda", before[1])
