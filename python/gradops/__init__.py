"""PyTorch ops whose derivatives are as accurate as their values, and stay finite where stock ones turn to NaN.

Every op `f` has a public `f_backward(grad, *args)`. A masked entry gets the gradient 0 through every op.
"""

import typing as _typing

from gradops import _moved
from gradops import distributions as distributions
from gradops import inplace as inplace
from gradops import linalg as linalg
from gradops._audit import audit as audit
from gradops._extension import get_include as get_include
from gradops._fuse import backend as _backend
from gradops._fuse import fuse as fuse
from gradops._helpers.flat import flatten as flatten
from gradops._helpers.flat import unflatten_like as unflatten_like
from gradops._helpers.jacobian import hvp as hvp
from gradops._helpers.jacobian import jvp as jvp
from gradops._helpers.jacobian import jvp_diff as jvp_diff
from gradops._helpers.jacobian import vjp as vjp
from gradops._helpers.version import torch_version as torch_version
from gradops._integrations import dtensor as _dtensor
from gradops._integrations import inductor as _inductor
from gradops._integrations import nodes as _nodes
from gradops._integrations import onnx as _onnx
from gradops._loops import find_root as find_root
from gradops._loops import scan as scan
from gradops._ops import exports as _exports
from gradops._patch import patch as patch
from gradops._verify import verify as verify

__version__ = "0.2.0"

if _typing.TYPE_CHECKING:
    from gradops._ops.exports import *  # noqa: F403

    def __getattr__(name: str) -> _typing.Callable[..., _typing.Any]:
        """The type of each alias and each `<op>_backward`."""

else:
    globals().update(_exports._public_ops())
    __all__ = [name for name in globals() if not name.startswith("_")]

_moved.register()
_nodes.register()
_dtensor.register()
_inductor.register()
_onnx.register()
_backend.register()
