"""The pickles of releases 0.1 and 0.2 make each fused module with `_blank`."""

from __future__ import annotations

from torch import nn

from fusedact.rewrite.install.switches import switch_for


def _blank(cls: type[nn.Module], methods: tuple[str, ...]) -> nn.Module:
    module = object.__new__(cls)
    for method in methods:
        switch_for(cls, method, user=module)
    return module
