"""Digests of the source code, which tie a result to what ran. They need neither git nor Triton."""

from __future__ import annotations

import ast
import hashlib
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
KERNELS = ROOT / "fusedact" / "triton_kernels"
SEARCHED_COMMITS = 300


def package_digest(root: Path = ROOT) -> str:
    """Of the package's Python files, by the ids that git would give them, so that `commit_of` need not read any."""
    blobs = {}
    for path in (root / "fusedact").rglob("*.py"):
        content = path.read_bytes()
        blobs[path.relative_to(root).as_posix()] = hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()
    return _digest(sorted(blobs.items()))


def commit_of(digest: str, root: Path = ROOT) -> str | None:
    """The latest ancestor of HEAD that changed the package and left it with this digest."""
    for commit in git("log", f"-{SEARCHED_COMMITS}", "--format=%h", "fusedact", root=root):
        entries = [entry.split(maxsplit=3) for entry in git("ls-tree", "-r", commit, "fusedact", root=root)]
        if _digest(sorted((name, blob) for _, _, blob, name in entries if name.endswith(".py"))) == digest:
            return commit
    return None


def git(*arguments: str, root: Path = ROOT) -> list[str]:
    """The lines that git prints, or none where there is no git or no repository."""
    try:
        return subprocess.run(["git", *arguments], capture_output=True, text=True, cwd=root).stdout.splitlines()
    except FileNotFoundError:
        return []


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


class _Name(NamedTuple):
    module: str  # within the kernels' package, such as matmul.plan
    name: str


@cache
def kernel_digests(folder: Path = KERNELS) -> dict[str, str]:
    """For every kernel, a digest of its code and of all that it names, without comments, docstrings or layout.

    A kernel is a jit function that returns nothing and that no other one names. Those that return something and that
    no other one names are the epilogues, which reach a kernel through its `Program`. Activations are not covered.
    """
    definitions: dict[_Name, ast.stmt] = {}
    imports: dict[_Name, _Name] = {}
    for path in sorted(folder.rglob("*.py")):
        tree, module = ast.parse(path.read_text()), ".".join(path.relative_to(folder).with_suffix("").parts)
        definitions |= {_Name(module, name): node for name, node in _definitions(tree)}
        imports |= {_Name(module, name): origin for name, origin in _imports(tree)}
    uses = {}
    for owner, node in definitions.items():
        names = {_Name(owner.module, child.id) for child in ast.walk(node) if isinstance(child, ast.Name)}
        uses[owner] = {imports.get(name, name) for name in names} & definitions.keys()

    functions = {
        name: node for name, node in definitions.items() if isinstance(node, ast.FunctionDef) and _is_jit(node)
    }
    roots = functions.keys() - {used for name in functions for used in uses[name]}
    kernels = {name for name in roots if _returns_nothing(functions[name])}
    digests = {}
    for kernel in sorted(kernels, key=lambda kernel: kernel.name):
        reached = _closure([kernel], uses)
        if any(name.name == "Program" for name in reached):
            reached |= _closure(roots - kernels, uses)
        digests[kernel.name] = _digest(sorted(repr(_structure(definitions[name])) for name in reached))
    return digests


def _definitions(tree: ast.Module) -> Iterator[tuple[str, ast.stmt]]:
    """The module's functions, classes and constants, and its jit functions even under an `if` or a `try`."""
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for child in ast.walk(node):
                if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
                    yield child.id, node
    for child in ast.walk(tree):
        if isinstance(child, ast.FunctionDef) and _is_jit(child):
            yield child.name, child


def _imports(tree: ast.Module) -> Iterator[tuple[str, _Name]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("fusedact.triton_kernels."):
            for alias in node.names:
                yield (
                    alias.asname or alias.name,
                    _Name(node.module.removeprefix("fusedact.triton_kernels."), alias.name),
                )


def _is_jit(function: ast.FunctionDef) -> bool:
    """Under `@jit`, `@gluon.jit`, `@jit(...)` and the like."""
    return any(ast.unparse(decorator).partition("(")[0].endswith("jit") for decorator in function.decorator_list)


def _returns_nothing(function: ast.FunctionDef) -> bool:
    return not any(isinstance(node, ast.Return) and node.value is not None for node in ast.walk(function))


def _closure(starts: Iterable[_Name], uses: Mapping[_Name, set[_Name]]) -> set[_Name]:
    reached, pending = set(), list(starts)
    while pending:
        name = pending.pop()
        if name not in reached:
            reached.add(name)
            pending += uses[name]
    return reached


def _structure(node: object) -> object:
    """A syntax tree as nested lists. Empty fields are left out, because each version of Python adds some."""
    if isinstance(node, list):
        return [_structure(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, _structure(value)) for name, value in sorted(ast.iter_fields(node)) if value not in (None, [])]
    return [type(node).__name__, *fields]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
