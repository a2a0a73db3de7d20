"""On a CPU, eager drops channels_last_3d for some convolutions, so the default route leaves those unfused."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fusedact


@pytest.mark.parametrize(
    ("shape", "taps", "threads"),
    [((1, 8, 8, 16, 32), 3, 2), ((1, 8, 8, 16, 32), 1, 2), ((2, 8, 4, 16, 16), 1, 1)],
    ids=["one volume", "one volume and one tap", "one tap and one thread"],
)
def test_the_default_route_gives_eagers_format(shape, taps, threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    x, weight = torch.randn(shape).to(memory_format=torch.channels_last_3d), torch.randn(64, 8, taps, taps, taps) / 16
    with fusedact.options(route="auto"):
        y = fusedact.conv3d(x, weight, activation="tanh")
    torch.testing.assert_close(y, F.conv3d(x, weight).tanh(), check_stride=True)
