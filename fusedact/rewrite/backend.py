"""The backend of `torch.compile(model, backend="fusedact")`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from fusedact.rewrite.matcher import match
from fusedact.rewrite.simplify import simplify
from fusedact.rewrite.steps import step_for, substitute


def rewrite_graph(module: GraphModule) -> GraphModule:
    """Replace the chains of one of Dynamo's graphs, and of its subgraphs, such as checkpointed regions.

    The steps run once, under AOTAutograd, which records autocast's casts and the `fusedact::*` ops that they call.
    """
    for part in module.modules():
        if isinstance(part, GraphModule):
            simplify(part.graph)
            chains, _ = match(part.graph)
            for chain, step in [(chain, step_for(chain)) for chain in chains]:
                substitute(chain, step)
            part.recompile()
    return module


def backend(
    module: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Fuse the graph's chains, then have Inductor compile the rest."""
    from torch._inductor import list_mode_options
    from torch._inductor.compile_fx import compile_fx

    patches = {**list_mode_options(mode or "default"), **(options or {})}
    patches = {name.replace("-", "_"): value for name, value in patches.items()}
    return compile_fx(rewrite_graph(module), inputs, config_patches=patches)  # type: ignore[return-value]
