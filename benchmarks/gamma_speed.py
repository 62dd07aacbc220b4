"""Time the Gamma gradient and the samplers against torch's, on shapes log-uniform in [0.01, 100]."""

import argparse
from functools import partial
from typing import Any

import torch
from speed import best_seconds, training_step
from table import describe_machine
from torch import Tensor

import gradops


def draw(home: Any, name: str, a: Tensor) -> Tensor:
    parameters = {"Gamma": (a, 1.0), "Beta": (a, 2.0), "Dirichlet": (a.view(-1, 16),), "StudentT": (a,)}[name]
    sample: Tensor = getattr(home, name)(*parameters, validate_args=False).rsample()
    return sample


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32", choices=["float32", "float64"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--side", type=int, default=256, help="there are side^2 shapes; a multiple of 4")
    parser.add_argument("--seconds", type=float, default=1, help="time spent on each row")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    a = 10 ** torch.empty(options.side**2, dtype=getattr(torch, options.dtype), device=options.device).uniform_(-2, 2)
    x = torch.distributions.Gamma(a, 1.0).sample()
    races: dict[str, list[Any]] = {
        "gamma_implicit_grad": [partial(f, a, x) for f in (torch._standard_gamma_grad, gradops.gamma_implicit_grad)],
        "gammainc": [partial(f, a, x) for f in (torch.special.gammainc, gradops.gammainc)],
    }
    for name in ["Gamma", "Beta", "Dirichlet", "StudentT"]:
        homes = (torch.distributions, gradops.distributions)
        races[f"{name}: rsample + backward"] = [training_step(partial(draw, home, name), [a]) for home in homes]

    print(f"{describe_machine(options.device)}; {len(a)} {options.dtype} elements, one thread\n")
    print("| | torch, ns an element | gradops | speed-up |\n| --- | ---: | ---: | ---: |")
    for name, steps in races.items():
        theirs, ours = (seconds / len(a) * 1e9 for seconds in best_seconds(steps, options.seconds, options.device))
        print(f"| {name} | {theirs:.3g} | {ours:.3g} | {theirs / ours:.1f} |")


if __name__ == "__main__":
    main()
