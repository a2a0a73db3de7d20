"""Write graphs and guards as Python functions. Each call that is saved here is saved in every step of the model."""

from __future__ import annotations

import functools
import itertools
import keyword
import linecache
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch.fx import Graph, Node

from fusedact.rewrite.capture.graph import expect, fork, unpack
from fusedact.rewrite.capture.guards import Guards

_INFIX: dict[object, str] = {operator.add: "+", operator.sub: "-", operator.mul: "*", operator.truediv: "/"}
_serial = itertools.count()


def compile_method(guards: Guards, graph: Graph | None, title: str) -> Callable[..., Any]:
    """A function of `(self, args, kwargs)` that returns MISS, ORIGINAL or the result.

    With `recomputing=True` it disregards hooks that have come or gone, as a checkpoint needs.
    """
    body = ["return ORIGINAL"] if graph is None else _Writer(guards).block(graph.nodes)
    return _define("self, args, kwargs, recomputing=False", [*guards.source(), *body], guards, title)


def compile_nodes(sources: Sequence[object], nodes: Sequence[Node]) -> Callable[[Sequence[Any]], Any]:
    """A function from the values of `sources` to that of the last node. The graph may lose the nodes afterwards."""
    guards = Guards()
    writer = _Writer(guards, result=nodes[-1])
    targets = "".join(f"{writer.source(source) if isinstance(source, Node) else '_'}, " for source in sources)
    body = [f"{targets}= values", *writer.block(nodes), f"return {writer.source(nodes[-1])}"]
    return _define("values", body, guards, "a chain, unfused")


def _define(parameters: str, body: list[str], guards: Guards, title: str) -> Callable[..., Any]:
    lines = [f"def bind({', '.join(guards.namespace)}):", f"    def generated({parameters}):"]
    lines += [*(f"        {line}" for line in body), "    return generated", ""]
    return _compile("\n".join(lines), title)(*guards.namespace.values())


@functools.lru_cache(maxsize=1024)
def _compile(source: str, title: str) -> Callable[..., Callable[..., Any]]:
    """A model's repeated layers share one piece of code, which then stays in the processor's caches."""
    filename, namespace = f"<fusedact variant {next(_serial)}: {title}>", dict[str, Any]()
    exec(compile(source, filename, "exec"), namespace)
    bind = namespace.pop("bind")
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)  # for tracebacks
    weakref.finalize(bind, linecache.cache.pop, filename, None)
    return bind


class _Writer:
    """Writes nodes as statements. `result` is always kept."""

    def __init__(self, guards: Guards, result: Node | None = None) -> None:
        self._guards, self._result = guards, result
        self._names: dict[Node, str] = {}

    def block(self, nodes: Iterable[Node]) -> list[str]:
        """Each activation is freed after its last use, as early as the original could have freed it."""
        lines: list[str] = []
        last_users = {source: node for node in nodes for source in node.all_input_nodes}
        for node in nodes:
            if node.target is fork:
                return lines + self._fork(node)
            lines += self._statement(node) + node.meta.get("afterwards", [])
            dead = [source for source in node.all_input_nodes if last_users[source] is node and source.op != "get_attr"]
            if dead and node.op != "output":
                lines.append(f"del {', '.join(map(self.source, dead))}")
        return lines

    def _fork(self, node: Node) -> list[str]:
        (condition, *live), arms = node.args, []
        for arm in node.meta["arms"]:
            self._names.update(zip(arm.find_nodes(op="placeholder"), map(self.source, live)))
            arms.append(self.block(arm.nodes))
        return [f"if {self.source(condition)}:", *(f"    {line}" for line in arms[0]), *arms[1]]

    def _statement(self, node: Node) -> list[str]:
        if node in self._names:  # an arm's placeholder
            return []
        if node.op == "output":
            return [f"return {self.source(node.args[0])}"]
        if node.target is expect:
            return [f"if {'not ' * bool(node.args[1])}{self.source(node.args[0])}: return ORIGINAL"]
        if node.target is unpack:
            items = "".join(f"u{index}, " for index in range(node.args[1]))  # type: ignore[arg-type]
            return [f"({items}) = {self.source(node.args[0])}", f"{self.source(node)} = ({items})", f"del ({items})"]
        value = node.target if node.op in ("placeholder", "get_attr") else self._call(node)
        return [f"{self.source(node)} = {value}" if node.users or node is self._result else str(value)]

    def _call(self, node: Node) -> str:
        values = list(map(self.source, node.args))
        if node.target in _INFIX:
            return f" {_INFIX[node.target]} ".join(values)
        if node.target is operator.getitem:
            return f"({values[0]})[{values[1]}]"
        if node.op == "call_function":
            callee = self._guards.constant(node.target)
        else:
            callee = f"({values.pop(0)})" + ("" if node.target == "__call__" else f".{node.target}")
        for name, value in node.kwargs.items():
            is_plain = name.isidentifier() and not keyword.iskeyword(name)
            values.append(f"{name}={self.source(value)}" if is_plain else f"**{self.source({name: value})}")
        return f"{callee}({', '.join(values)})"

    def source(self, value: object) -> str:
        if isinstance(value, Node):
            return self._names.setdefault(value, f"n{len(self._names)}")
        if isinstance(value, (tuple, list)):
            items = "".join(f"{self.source(item)}, " for item in value)
            return f"({items})" if isinstance(value, tuple) else f"[{items}]"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self.source(key)}: {self.source(item)}" for key, item in value.items()) + "}"
        if isinstance(value, slice):
            return f"slice{self.source((value.start, value.stop, value.step))}"
        return self._guards.constant(value)
