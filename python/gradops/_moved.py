"""Keeps the private modules that old pickles name, and gives new pickles public names."""

import sys

# From the name in format 1 to the present one.
_MODULES = {
    **{f"_{name}": f"_ops.{name}" for name in ["activations", "arithmetic", "log_space", "powers", "reductions"]},
    **{f"_{name}": f"_ops.{name}" for name in ["special", "trigonometric"]},
    **{f"_{name}": f"_helpers.{name}" for name in ["flat", "jacobian", "version"]},
    "_report": "_audit.report",
}


def register() -> None:
    for old, new in _MODULES.items():
        sys.modules[f"gradops.{old}"] = sys.modules[f"gradops.{new}"]
    package = vars(sys.modules["gradops"])
    for name in package["__all__"]:
        if callable(package[name]):
            package[name].__module__ = "gradops"
