"""Print the lists of docs/api.md: each public name, with its signature and the first line of its docstring."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import gradops

# The heading for each file or folder of the package that defines names of the top level, in the order of the page.
SECTIONS = {
    "Tools": ["_patch", "_audit", "_verify", "_fuse", "_loops"],
    "Jacobian products and helpers": ["_helpers", "_extension"],
    "Arithmetic and choices": ["arithmetic", "choices"],
    "Powers and logarithms": ["powers", "log_space"],
    "Trigonometric and hyperbolic functions": ["trigonometric"],
    "Activations": ["activations"],
    "Special functions": ["special", "bessel", "quantiles"],
    "Reductions, losses and layers": ["reductions", "losses", "layers"],
}
PACKAGE = Path(gradops.__file__).parent


def signature(function: Any) -> str:
    """Leaves out the annotations, and the `self` or `cls` of a method."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    return str(inspect.Signature(parameters)).replace("'", '"')


def summary(value: Any) -> str:
    if not value.__doc__:
        raise ValueError(f"{value} is public, and needs a docstring")
    return " ".join(inspect.cleandoc(value.__doc__).split("\n\n")[0].split())


def members(kind: type) -> Iterator[str]:
    """The methods and properties that gradops defines. Those that a class inherits from torch are torch's to list."""
    for name in dir(kind):
        owner = next(base for base in kind.__mro__ if name in vars(base))
        if name.startswith("_") or not owner.__module__.startswith("gradops"):
            continue
        member = getattr(kind, name)
        if isinstance(member, property):
            yield f"    - `.{name}`: {summary(member)}"
        elif callable(member):
            yield f"    - `.{name}{signature(member)}`: {summary(member)}"


def entries(module: ModuleType) -> Iterator[tuple[Any, str]]:
    """Each function or class of a module with its text. An alias joins its op, and no `<op>_backward` is listed."""
    names = defaultdict(list)
    for name in module.__all__:
        value = getattr(module, name)
        if callable(value) and not name.endswith("_backward"):
            names[value].append(name)
    for value in sorted(names, key=lambda value: value.__name__):
        aliases = "".join(f" or `{name}`" for name in sorted(names[value]) if name != value.__name__)
        line = f"- `{value.__name__}{signature(value)}`{aliases}: {summary(value)}"
        yield value, "\n".join([line, *(members(value) if isinstance(value, type) else [])])


def section_of(value: Any) -> str:
    function = vars(value)["__init__"] if isinstance(value, type) else value
    source = Path(inspect.unwrap(function).__code__.co_filename).relative_to(PACKAGE).with_suffix("")
    for heading, places in SECTIONS.items():
        if set(places) & set(source.parts):
            return heading
    raise ValueError(f"{value.__name__} is defined in {source}, which SECTIONS does not name")


def main() -> None:
    sections: dict[str, list[str]] = {heading: [] for heading in SECTIONS}
    for value, text in entries(gradops):
        sections[section_of(value)].append(text)
    for module in (gradops.linalg, gradops.inplace, gradops.distributions):
        sections[f"`{module.__name__}`"] = [text for _, text in entries(module)]
    print("these lists come from the docstrings. A name is in `gradops` itself, unless its heading names a module.")
    for heading, texts in sections.items():
        print(f"\n## {heading}\n", *texts, sep="\n")


if __name__ == "__main__":
    main()
