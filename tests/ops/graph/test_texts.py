"""A damaged or huge text is a short ValueError, and never a crash."""

import pytest
import torch
from graphs import LSTM_CELL, RandomGraph, run

X = torch.ones(3)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "version v1"),
        ("v2 t; return $0", "version v1"),
        ("1; tanh 0 $0; return $1", "version v1"),
        ("v1 n; return $0", "with a t among them"),
        ("v1 t", "the name of a rule"),
        ("v1 t; return", "expected the outputs"),
        ("v1 t; return $0; return $0", "nothing after them"),
        ("v1 t; tanh 0 $1; return $1", "an earlier operation"),
        ("v1 t; tanh 0 $-1; return $1", "expected a number"),
        ("v1 t; mul 3 $0 $0 $0; return $1", "no such kernel"),
        ("v1 t; _floor 1 $0 $0; return $1", "no such kernel"),
        ("v1 t; tanh 0 $0 $0; return $1", "count of arguments"),
        ("v1 t; custom $0 $0; return $1", "count of arguments"),
        ("v1 t; nothing\N{SNOWMAN} 0 $0; return $1", "the name of a rule"),
        ("v1 t; softplus 0 $0 $0; return $1", "must be a constant"),
        ("v1 t; softplus 0 $0 0; return $1", "beta must be"),
        ("v1 t; gelu 0 $0 2; return $1", "must be 0 or 1"),
        ("v1 t; _polygamma 0 $0 1e9; return $1", "from 0 to 200"),
        ("v1 t; return $0:complex64", "or a type"),
        ("v1 t; return $0:drop=1", "only a summed dimension"),
        ("v1 t; return $0:sum=2", "sums the dimension -2"),
        ("v1 tt; return $0", "takes 2 tensors and 0 numbers, but got 1 and 0"),
    ],
)
def test_a_bad_text(text, reason):
    with pytest.raises(ValueError, match=rf"^gradops\.\w+: .*{reason}"):
        run(text, X)


def chain_of(count):
    return "v1 t; " + "".join(f"neg 0 ${k}; " for k in range(count)) + f"return ${count}"


def test_the_longest_graph():
    x = X.clone().requires_grad_()
    (y,) = run(chain_of(100_000), x)
    assert y.tolist() == torch.autograd.grad(y, x, X)[0].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "make",
    [
        lambda: chain_of(100_001),
        lambda: chain_of(300_000),
        lambda: "v1 " + "t" * 10**6 + "; return $0",
        lambda: "v1 t; return" + " $0" * 10**6,
        lambda: "v1 t; custom" + " 1" * (10**6 + 1) + "; return $1",
        lambda: "v1 t; " + "x" * 30_000_000,
    ],
)
def test_a_huge_text_is_refused_and_not_quoted(make):
    with pytest.raises(ValueError, match=r"at most|too many") as error:
        run(make(), X)
    assert len(str(error.value)) < 300


def test_a_text_of_format_2_has_the_same_limits():
    with pytest.raises(ValueError, match="at most 100000 operations"):
        torch.ops.gradops._fused_1_to_1(X, chain_of(300_000).replace("v1 t", "1"))


def test_mutated_texts():
    hypothesis = pytest.importorskip("hypothesis")
    st = hypothesis.strategies
    texts = [LSTM_CELL, *(RandomGraph(seed).text for seed in range(5))]
    words = ["", "$0", "$9", "$99", "0", "1", "2", "4", "-1", "nan", "1e999", ";", "return", "custom", "detach"]
    words += ["betainc", "_select", "clip", "$1:bool", "$2:int8:sum=3", "$0:sum=18446744073709551615", "\0"]
    edits = st.tuples(st.integers(0, 200), st.integers(0, 2), st.sampled_from(words) | st.text(max_size=3))
    outcomes = set()

    @hypothesis.settings(derandomize=True, database=None, deadline=None, max_examples=1500)
    @hypothesis.given(st.sampled_from(texts), st.lists(edits, min_size=1, max_size=3))
    def check(text, changes):
        kinds, parts = text.partition(";")[0].removeprefix("v1 "), text.split(" ")
        for place, removed, word in changes:
            place %= len(parts) + 1
            parts[place : place + removed] = [word]
        inputs = [torch.rand(2, 2, 3, requires_grad=True) if kind == "t" else 0.5 for kind in kinds]
        try:
            outputs = [y for y in run(" ".join(parts), *inputs) if y.requires_grad]
            torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs])
            outcomes.add("ran")
        except ValueError as error:
            assert str(error).startswith("gradops.") and len(str(error)) < 300
            outcomes.add("refused")

    check()
    assert outcomes == {"ran", "refused"}
