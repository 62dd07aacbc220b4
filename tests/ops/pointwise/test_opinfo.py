"""An outside judge: the sample inputs of PyTorch's own OpInfo database."""

import pytest
import torch
from helpers import samples_of
from op_table import STOCK_OPS

import gradops

pytest.importorskip("expecttest", reason="torch's database needs expecttest")
from torch.testing._internal.common_methods_invocations import op_db

NAMES = {
    "mod": "remainder",
    "clip": "clamp",
    "trigamma": "polygamma",
    "smooth_l1": "nn.functional.smooth_l1_loss",
    "log_sigmoid": "nn.functional.logsigmoid",
}


def prelu(x, weight):
    return gradops.prelu(x, weight.reshape([-1] + [1] * (x.dim() - 2) if x.dim() > 1 else []))


def smooth_l1(x, target, reduction="mean", beta=1.0):
    losses = gradops.smooth_l1(x - target, beta**-0.5) if beta else gradops.abs(x - target)
    return losses if reduction == "none" else getattr(losses, reduction)()


# gradops in torch's signature, where the two differ.
ADAPTERS = {
    "prelu": prelu,
    "logit": lambda x, eps=None: gradops.logit(x if eps is None else gradops.clip(x, eps, 1 - eps)),
    "smooth_l1": smooth_l1,
    "leaky_relu": lambda x, negative_slope=0.01: gradops.leaky_relu(x, negative_slope),
    "softplus": lambda x, beta=1, threshold=None: gradops.softplus(x, beta),
    "polygamma": lambda x, n: gradops.polygamma(n, x),
    "trigamma": lambda x, n: gradops.trigamma(x) if n == 1 else gradops.polygamma(n, x),
}


def judge_of(name):
    wanted = NAMES.get(name, name)
    return next(info for info in op_db if info.name in (wanted, f"nn.functional.{wanted}", f"special.{wanted}"))


@pytest.mark.parametrize("name", sorted({op.name for op in STOCK_OPS}))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_samples(device, name, dtype):
    """The exceptions are rows of "Where gradops differs from torch" in docs/ops.md."""
    info, ours = judge_of(name), ADAPTERS.get(name) or getattr(gradops, name)
    samples = list(samples_of(info, device, dtype, requires_grad=True))
    assert samples
    for sample in samples:
        if name == "logit" and sample.args and sample.args[0] > 0.5:
            continue  # bounds that cross are a convention of torch's eps, which gradops lacks
        arguments = [sample.input, *sample.args]
        if name == "ldexp":  # the terms of a broadcast gradient are up to 2^9 times their sum, so each is compared
            arguments = list(torch.broadcast_tensors(*arguments))
        tensors = [x for x in [*arguments, *sample.kwargs.values()] if isinstance(x, torch.Tensor) and x.requires_grad]
        options = {key: value for key, value in sample.kwargs.items() if key != "threshold"}
        # torch computes in float64 here, so that its own rounding does not count against us.
        wide = {
            id(x): x.detach().double().requires_grad_() for x in [*arguments, *options.values()] if torch.is_tensor(x)
        }
        expected = info.op(
            *(wide.get(id(x), x) for x in arguments), **{key: wide.get(id(x), x) for key, x in options.items()}
        )
        got, grad = ours(*arguments, **options), torch.rand_like(expected).to(dtype) + 0.5
        results = [got, *torch.autograd.grad(got, tensors, grad)]
        truths = [expected, *torch.autograd.grad(expected, [wide[id(x)] for x in tensors], grad.double())]
        # torch's trigamma has only nine digits, in float64 too.
        tolerance = {"rtol": 1e-5, "atol": 1e-5} if dtype == torch.float32 else {"rtol": 1e-8, "atol": 1e-9}
        torch.testing.assert_close(results, [y.to(dtype) for y in truths], equal_nan=True, **tolerance)
