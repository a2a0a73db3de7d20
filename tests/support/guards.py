"""Runs each vector kernel on copies of its tensors that lie between guard regions.

A stray write changes a guard. A stray read finds NaN, in every floating-point dtype, and spoils the result.
"""

import contextlib
from unittest import mock

import torch

from fusedact.backends.cpu import launch

GUARD_BYTES, POISON = 4096, 0xFF


def _between_guards(size):
    return torch.full((size + 2 * GUARD_BYTES,), POISON, dtype=torch.uint8, device="cpu")


def _bytes_of(tensor):
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())


@contextlib.contextmanager
def guarded_launches():
    """Yields a list that gains the source of each kernel that is launched."""
    sources, scratches, bind = [], [], launch.Launch._bound

    def new_scratch(floats):
        scratches.append(_between_guards(4 * floats))
        return scratches[-1][GUARD_BYTES:].view(torch.float32)

    def bound(self, source):
        run = bind(self, source)

        def guarded(*arguments):
            sources.append(source)
            assert [x.dtype for x in arguments if torch.is_tensor(x)] == [
                kind for kind in source.arguments if isinstance(kind, torch.dtype)
            ]
            originals = {x.untyped_storage(): _bytes_of(x) for x in arguments if torch.is_tensor(x)}
            copies = {storage: _between_guards(storage.nbytes()) for storage in originals}
            for storage, copy in copies.items():
                copy[GUARD_BYTES:-GUARD_BYTES] = originals[storage]

            def moved(x):
                start = GUARD_BYTES + x.storage_offset() * x.itemsize
                return copies[x.untyped_storage()][start : start + x.itemsize].view(x.dtype)

            run(*[moved(x) if torch.is_tensor(x) else x for x in arguments])
            for memory in (*copies.values(), *scratches):
                assert (memory[:GUARD_BYTES] == POISON).all() and (memory[-GUARD_BYTES:] == POISON).all()
            scratches.clear()
            written = {x.untyped_storage() for x in arguments[-self._writes :] if torch.is_tensor(x)}
            for storage, copy in copies.items():
                if storage in written:
                    originals[storage].copy_(copy[GUARD_BYTES:-GUARD_BYTES])
                else:
                    assert torch.equal(originals[storage], copy[GUARD_BYTES:-GUARD_BYTES])

        return guarded

    with mock.patch.object(launch.Launch, "_bound", bound), mock.patch.object(launch, "new_scratch", new_scratch):
        yield sources
