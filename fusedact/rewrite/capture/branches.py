"""The paths through a function whose branches depend on values that are known only at run time.

The function is run once for each path. A path that raises is left to the original, and its branch becomes a check.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch.fx import Graph, Node

from fusedact.rewrite.capture.bytecode import instruction_at
from fusedact.rewrite.capture.graph import expect, fork
from fusedact.rewrite.capture.recorder import MAX_BRANCHES, Choices, Past, Recorder
from fusedact.rewrite.capture.refusal import Cause, Untraceable, is_traced


class Warned(Untraceable):
    """Ends a path that warns. Like a path that raises, it is taken to be the exception."""


@dataclass
class Path:
    nodes: list[Node]
    checks: list[Node]  # those of the nodes that are this function's own branches
    past: Past
    result: object = None
    error: type[Exception] | None = None  # the exception itself would hold the frames, and the model, in a cycle


def explore(recorder: Recorder, run: Callable[[], object], can_run_again: bool) -> list[Path]:
    """Every path through a function. At least one of them returns."""
    start, outer = recorder.mark(), recorder.choices
    paths: list[Path] = []
    pending: list[list[bool]] = [[]]
    while pending:
        if len(paths) == (MAX_BRANCHES if can_run_again else 1):
            raise branching(paths[0])
        recorder.rewind(start)
        recorder.choices = choices = Choices(pending.pop())
        result = error = None
        try:
            result = run()
        except Exception as raised:
            if not (choices.checks and _is_deliberate(raised)):
                raise
            if not (pending or choices.untried) and all(path.error for path in paths):
                raise
            error = type(raised)
        finally:
            recorder.choices = outer
        paths.append(Path(recorder.nodes[start[0] :], choices.checks, recorder.past, result, error))
        pending += choices.untried
    recorder.rewind(start)
    return paths


def _is_deliberate(error: Exception) -> bool:
    """Whether traced code raised this itself, as opposed to tripping over a stand-in."""
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    if entry is None or not is_traced(entry.tb_frame):
        return isinstance(error, Warned)
    return instruction_at(entry.tb_frame.f_code, entry.tb_lasti).opname == "RAISE_VARARGS"


def branching(path: Path) -> Untraceable:
    return Untraceable(
        Cause.BRANCH, "branches on a value that is known only at run time", path.checks[0].meta["source"]
    )


def require_in_time(check: Node) -> None:
    if check.meta["after_side_effects"]:
        raise Untraceable(Cause.ORDER, "checks a value after a step that must not run twice", check.meta["source"])


def join_paths(paths: Sequence[list[Node]], start: int = 0, inputs: Sequence[int] = ()) -> Graph:
    """One graph for paths that end in output nodes. Where they part, it forks.

    The paths are alike before `start`, where the graph begins. `inputs` are the positions of the nodes that it needs.
    """
    graph, first = Graph(), paths[0]
    copies = {}
    for index in inputs:
        copies[first[index]] = placeholder = graph.placeholder("n")
        placeholder.meta = {key: first[index].meta.get(key) for key in ("scope", "source", "facts")}
    for index, node in enumerate(first[start:], start):
        if node.target is not expect or all(path[index].args[1] == node.args[1] for path in paths):
            if node.target is expect:
                require_in_time(node)
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if "child" in node.meta:
                lines = (line for path in paths for line in path[index].meta.get("afterwards", ()))
                copies[node].meta["afterwards"] = list(dict.fromkeys(lines))
            continue
        live = sorted({position for path in paths for position in _needed_after(path, index)})
        branch = graph.call_function(fork, (copies[node.all_input_nodes[0]], *(copies[first[each]] for each in live)))
        sides = [[path for path in paths if path[index].args[1] is side] for side in (True, False)]
        branch.meta = {key: node.meta[key] for key in ("scope", "source")}
        branch.meta["arms"] = [join_paths(side, index + 1, live) for side in sides]
        graph.output(branch)
        break
    return graph


def _needed_after(path: list[Node], index: int) -> list[int]:
    needed = {source for node in path[index + 1 :] for source in node.all_input_nodes}
    return [position for position, node in enumerate(path[:index]) if node in needed]
