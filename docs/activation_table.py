"""Prints the table in activations.md."""

from fusedact.activations import TABLE, Definition


def row(definition: Definition) -> list[str]:
    return [
        f"`{definition.name}`",
        ", ".join(f"`{name}={value:g}`" for name, value in definition.defaults.items()),
        f"`nn.{definition.module.__name__}`" if definition.module else "",
        definition.saves,
        "yes" if definition.saves != "input" or definition.inverse else "",
    ]


def table() -> str:
    header = ["Name", "Parameters", "Module", "Backward saves", "Gradient from `y` alone"]
    rows = [header, ["---"] * len(header), *(row(TABLE[name]) for name in sorted(TABLE))]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in rows)


if __name__ == "__main__":
    print(table(), end="")
