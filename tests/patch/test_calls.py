"""patch.calls."""

import copy
import pickle

import torch
import torch.nn.functional as F
from patching import in_thread, leaf

import gradops


def test_each_fate_is_counted():
    x = leaf(1.0, 2.0)
    with gradops.patch(skip="cos") as patch:
        x.tanh(), torch.tanh(x), x.cos(), x.to(torch.complex64).sin(), F.softplus(x, threshold=1), F.normalize(x, dim=0)
    assert patch.calls == {
        "tanh": (2, {}),
        "cos": (0, {"not chosen": 1}),
        "sin": (0, {"type, layout or device": 1}),
        "softplus": (0, {"size, options or settings": 1}),
        "normalize": (1, {}),
    }
    header, first, *rest = str(patch.calls).splitlines()
    assert (header.split()[:2], first.split()) == (["op", "routed"], ["tanh", "2", "0"])
    assert ["cos", "0", "1", "not", "chosen", "(1)"] in [line.split() for line in rest]


def test_the_innermost_patch_counts_over_all_its_blocks_and_threads():
    x, outer, inner = leaf(1.0), gradops.patch(), gradops.patch()
    assert "no call" in str(outer.calls)
    with outer:
        x.sin(), inner(x.cos)(), x.sin()
    x.sin()
    outer(x.sin)()
    inner.install()
    try:
        in_thread(x.cos)
    finally:
        inner.undo()
    assert (outer.calls, inner.calls) == ({"sin": (3, {})}, {"cos": (2, {})})


def test_a_copy_starts_from_nothing():
    with gradops.patch() as patch:
        leaf(1.0).sin()
    assert patch.calls and not copy.deepcopy(patch).calls and not pickle.loads(pickle.dumps(patch)).calls
