"""Finds the ops that `gradops` exports: each wrapper in these modules, its rule's aliases, and their backwards."""

# ruff: noqa: F403
import typing as _typing

from gradops._extension import _C
from gradops._ops import backward as _backward
from gradops._ops.activations import *
from gradops._ops.arithmetic import *
from gradops._ops.bessel import *
from gradops._ops.choices import *
from gradops._ops.layers import *
from gradops._ops.log_space import *
from gradops._ops.losses import *
from gradops._ops.powers import *
from gradops._ops.quantiles import *
from gradops._ops.reductions import *
from gradops._ops.special import *
from gradops._ops.trigonometric import *


def _public_ops() -> dict[str, _typing.Any]:
    forwards = _backward.wrappers_in(globals())
    forwards |= {alias: forwards[rule.name] for rule in _C.rules() for alias in rule.aliases}
    return forwards | _backward.backwards_of(forwards, "gradops")
