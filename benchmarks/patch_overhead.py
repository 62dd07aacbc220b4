"""Time what patch() adds to a call on 8 numbers, and what patch() and audit() add to a training step."""

import argparse
import contextlib
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import torch
from table import describe_machine
from torch import nn

import gradops

Scope = contextlib.AbstractContextManager[Any]
NOT_ROUTED = ["x.shape", "x.view(2, 4)", "x[0]", "x.sum()", "torch.cumsum(x, dim=0)", "x + x", "x / 3", "F.relu(x)"]
ROUTED = ["x.exp()", "x * x", "x * 2", "x.tanh()", "F.gelu(x)", "x.norm()"]


def best_seconds(step: Callable[[], object], scopes: Sequence[Scope], calls: int, rounds: int) -> list[float]:
    """The scopes take turns, so that noise hits all alike."""

    def seconds(scope: Scope) -> float:
        with scope:
            return timeit.timeit(step, number=calls) / calls

    return [min(times) for times in zip(*(map(seconds, scopes) for _ in range(rounds)), strict=True)]


def stabilized_steps(rounds: int) -> None:
    """Steps with no formula to rescue, so that only the bookkeeping counts."""
    weight, start = torch.randn(8, 8, requires_grad=True), torch.randn(4, 8)
    layer, tokens = nn.TransformerEncoderLayer(64, 4, 256, activation="gelu"), torch.randn(16, 4, 64)

    def tiny_cell() -> None:
        h = start
        for _ in range(20):
            gate = torch.sigmoid(h @ weight)
            h = 0.5 * gate * torch.tanh(h[:, :1] + h @ weight) + h.square().mean() / 8
        h.sum().backward()

    steps = {
        "a recurrent cell of 4 x 8": tiny_cell,
        "a small transformer layer": lambda: layer(tokens).sum().backward(),
    }
    for name, step in steps.items():
        plain, stable = best_seconds(step, [gradops.patch(stabilize=False), gradops.patch()], 3, rounds)
        print(f"Under patch(), {name} takes {stable / plain:.2f}x its time with `stabilize=False`.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40, help="timings of each call")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    torch.set_num_threads(1)
    scopes: list[Scope] = [contextlib.nullcontext(), gradops.patch()]
    names = {"torch": torch, "F": nn.functional, "x": torch.rand(8, requires_grad=True)}

    print(f"{describe_machine('cpu')}\n\n| call | routed | torch, us | added, us |\n| --- | --- | ---: | ---: |")
    for call in NOT_ROUTED + ROUTED:
        stock, patched = best_seconds(eval(f"lambda: {call}", names), scopes, 500, rounds)
        added = round((patched - stock) * 1e6, 1) + 0  # + 0 turns -0 into 0
        print(f"| `{call}` | {'yes' if call in ROUTED else 'no'} | {stock * 1e6:.1f} | {added:.1f} |")
    block = min(timeit.repeat("with patch(): pass", globals={"patch": gradops.patch}, number=500, repeat=rounds)) / 500
    print(f"\nAn empty `with gradops.patch():` block takes {block * 1e6:.1f} us.")

    layer, tokens = nn.TransformerEncoderLayer(256, 4, 1024, activation="gelu"), torch.randn(64, 4, 256)
    stock, patched, audited = best_seconds(
        lambda: layer(tokens).sum().backward(), [*scopes, gradops.audit()], 1, rounds
    )
    print(
        f"\nForward + backward of a transformer layer: {stock * 1e3:.1f} ms; "
        f"{patched / stock:.2f}x that under patch(), {audited / stock:.2f}x under audit()."
    )
    stabilized_steps(rounds)


if __name__ == "__main__":
    main()
