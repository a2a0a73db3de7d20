"""The assumptions of a trace, kept as the Python source that checks them."""

from __future__ import annotations

MISS = object()  # what a variant returns when its guards fail
ORIGINAL = object()  # and when they hold, but the model's own method is to run


def same(value: object, expected: object) -> bool:
    """Whether two constants cannot be told apart. `==` would take 1 for 1.0, and 0.0 for -0.0."""
    return type(value) is type(expected) and repr(value) == repr(expected)


class Guards:
    """Straight-line code over `self`, `args` and `kwargs`.

    It reaches every module and tensor through those three, so a variant also serves a replica with other weights.
    """

    def __init__(self) -> None:
        self.namespace: dict[str, object] = {"MISS": MISS, "ORIGINAL": ORIGINAL, "same": same}
        self.floats: dict[str, float] = {}  # those that the trace has read, by path
        self._lines: dict[str, str | None] = {}  # expression -> the variable that holds it, or None for a condition
        self._names: dict[int, str] = {}

    def constant(self, value: object) -> str:
        """Source for an object that the trace holds on to."""
        return repr(value) if value is None or type(value) in (bool, int, str) else self._named(value)

    def _named(self, value: object) -> str:
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self.namespace[name] = value
        return name

    def variable(self, source: str) -> str:
        """A variable that holds the expression's value from here on."""
        return source if source.isidentifier() else str(self._lines.setdefault(source, f"v{len(self._lines)}"))

    def require(self, condition: str) -> None:
        self._lines.setdefault(condition)

    def require_all(self, conditions: frozenset[str]) -> None:
        self._lines.update(dict.fromkeys(sorted(conditions.difference(self._lines))))

    def identical(self, source: str, value: object) -> None:
        self.require(f"{source} is {self._named(value) if value is not None else None}")

    def equal(self, source: str, value: object) -> None:
        if value is None or isinstance(value, bool):
            return self.identical(source, value)
        name = self._named(value)  # never a literal, so that the usual case is settled by identity
        self.require(f"{source} is {name} or same({source}, {name})")

    def namespace_of(self, source: str) -> str:
        return self.variable(f"{source}.__dict__")

    def __len__(self) -> int:
        return len(self._lines)

    def truncate(self, length: int) -> None:
        while len(self._lines) > length:
            self._lines.popitem()

    def source(self) -> list[str]:
        lines = [f"{name} = {text}" if name else f"if not ({text}): return MISS" for text, name in self._lines.items()]
        body = [f"    {line}" for line in lines or ["pass"]]
        return ["try:", *body, "except (AttributeError, LookupError, ValueError): return MISS"]
