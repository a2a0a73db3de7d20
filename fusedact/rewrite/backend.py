"""The backend of `torch.compile(model, backend="fusedact")`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from fusedact import compat
from fusedact.rewrite.patterns.matcher import match
from fusedact.rewrite.patterns.simplify import simplify
from fusedact.rewrite.patterns.steps import step_for, substitute


def rewrite_graph(module: GraphModule) -> GraphModule:
    """Replace the chains of one of Dynamo's graphs, and of its subgraphs, such as checkpointed regions.

    The steps run once, under AOTAutograd, which records autocast's casts and the `fusedact::*` ops that they call.
    """
    for part in module.modules():
        if isinstance(part, GraphModule):
            simplify(part.graph)
            # Inductor fuses the arithmetic of these with what surrounds it.
            chains, _ = match(part.graph, rms_norms=False, losses=False)
            for chain, step in [(chain, step_for(chain)) for chain in chains]:
                substitute(chain, step)
            part.recompile()
    return module


def backend(
    module: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Fuse the graph's chains, then have Inductor compile the rest."""
    return compat.compile_with_inductor(rewrite_graph(module), inputs, mode or "default", options or {})
