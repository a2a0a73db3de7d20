"""Prints the table in activations.md."""

from collections import defaultdict

from fusedact.activations import TABLE, Definition


def call(definition: Definition) -> str:
    parameters = ", ".join(f"{name}={value:g}" for name, value in definition.defaults.items())
    return f"`{definition.name}({parameters})`" if parameters else f"`{definition.name}`"


def table() -> str:
    groups = defaultdict(list)
    for _, definition in sorted(TABLE.items()):
        from_output = "yes" if definition.saves != "input" or definition.inverse else "no"
        groups[definition.saves, from_output].append(call(definition))
    header = ["Names, with their parameters", "Backward saves", "Gradient from `y` alone"]
    rows = [header, ["---"] * len(header), *([", ".join(names), *kind] for kind, names in sorted(groups.items()))]
    modules = sorted(f"`nn.{each.module.__name__}`" for each in TABLE.values() if each.module)
    lines = "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
    return f"{lines}\nThese modules can stand in for their names: {', '.join(modules)}.\n"


if __name__ == "__main__":
    print(table(), end="")
