"""Store exported programs and pickles, with their results, for tests/released/test_stored.py.

Run it once for each release, with that release installed and the oldest supported torch, whose files every later torch
reads. Never run it again for a folder that exists: those files stand for what users have on their disks.
"""

import argparse
import dataclasses
import io
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gradops
from gradops import inplace, linalg

ops = torch.ops.gradops


class Program(nn.Module):
    def __init__(self, function: Callable[..., list[Tensor]]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor, y: Tensor, a: Tensor) -> list[Tensor]:
        return self.function(x, y, a)


def direct(x: Tensor, y: Tensor, a: Tensor) -> list[Tensor]:
    """Each kind of op. The views hold only while the results keep their layout.

    The in-place ops get constants, since they decompose into a copy that torch cannot differentiate.
    """
    return [
        *(gradops.tanh(x), gradops.softplus(x, 2), gradops.gelu(x, "tanh"), gradops.polygamma(2, x)),
        *(gradops.hypot(x, y), gradops.pow(x, 3), gradops.pow(2, x), gradops.add(x, y, 2), gradops.gammainc(x, y)),
        *(gradops.clip(x, 0.3), gradops.clip(x, y / 2, y)),
        *(inplace.mul_((x > 0.5).double(), 3), inplace.exp_((x > 0.5).double()), linalg.diag(x[0])),
        *(gradops.norm(x), gradops.norm(x, 1, True), gradops.normalize(x, 0), gradops.logsumexp(x, -1)),
        *(gradops.angle_between(x, y), linalg.cross(x, y), linalg.trace(a), linalg.tril(a)),
        *(linalg.inv(a).view(-1), *linalg.inv_ex(a), linalg.solve(a, x), linalg.solve(a, a * a).view(-1)),
        *(*linalg.solve_ex(a, x), *linalg.gesv(x, a), linalg.cholesky(a).view(-1), *linalg.cholesky_ex(a, True)),
        *(linalg.potrf(a), linalg.det(a), *linalg.slogdet(a)),
    ]


def private(x: Tensor, y: Tensor, a: Tensor) -> list[Tensor]:
    """The ops that the graph of a backward pass holds."""
    x, y, a = x.detach(), y.detach(), a.detach()
    u, v, grad = x[..., None], y[..., None], y[:, :1]
    lu, pivots, _ = ops._lu(a, "")
    results = [
        *(ops._exp_from_output_backward(y, x), ops._sqrt_from_output_backward(y, x), ops._times(x, y)),
        *(ops._hypot_backward_xy(y, x, y), ops._div_backward_y(y, x, y), ops._gamma_path(x, y)),
        *(op(x, [-1]) for op in (ops._norm, ops._normalize, ops._logsumexp, ops._logsumexp_slope)),
        *(ops._norm_backward(x, grad, [-1]), ops._logsumexp_backward(x, grad, [-1])),
        *(op(x, y, [-1]) for op in (ops._normalize_backward, ops._angle_between, ops._angle_between_slope)),
        ops._angle_between_backward(x, y, grad, [-1]),
        *(op(a, "") for op in (ops._lu, ops._inv, ops._inv_ex, ops._cholesky, ops._cholesky_ex, ops._trace)),
        *(op(a, lu, pivots, "") for op in (ops._det, ops._slogdet, ops._cofactors, ops._cofactors_ex)),
        *(op(a, u, "") for op in (ops._solve, ops._solve_ex)),
        *(ops._inv_backward(a * a, a, ""), ops._cholesky_backward(a * a, a.tril(), "")),
        *(ops._solve_backward(lu, pivots, u, v, ""), ops._inverse_transpose(lu, pivots, "")),
        *(ops._cross(u, v, ""), ops._cross_backward(u * v, u, v, "")),
    ]
    return [tensor for result in results for tensor in ([result] if isinstance(result, Tensor) else result)]


def stock(x: Tensor, y: Tensor, a: Tensor) -> list[Tensor]:
    hidden = F.mish(x @ a[0]).tanh() * y.sigmoid() / x.norm(dim=-1, keepdim=True)
    masked = torch.where(x > 0.5, (x - 0.5).sqrt(), 0)
    return [F.normalize(hidden), masked, hidden.logsumexp(0), torch.linalg.solve(a, hidden), a.det(), a.inverse()]


def without_paths(archive: bytes) -> bytes:
    """An exported program holds the stack trace of each op."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as source, zipfile.ZipFile(result, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith(".json"):
                content = re.sub(rb'"stack_trace": "(\\.|[^"\\])*"', b'"stack_trace": ""', content)
            target.writestr(name, content)
    return result.getvalue()


def results_of(module: nn.Module, inputs: tuple[Tensor, ...]) -> dict[str, Any]:
    leaves = [x.clone().requires_grad_() for x in inputs]
    outputs = module(*leaves)
    loss = sum((y.sin().sum() for y in outputs), torch.zeros(()))
    gradients = torch.autograd.grad(loss, leaves) if loss.requires_grad else ()
    return {"inputs": inputs, "outputs": [y.detach() for y in outputs], "gradients": gradients}


def store_programs(folder: Path) -> dict[str, Any]:
    x, y, square = torch.rand(4, 3).double() + 0.1, torch.rand(4, 3).double() + 0.1, torch.randn(4, 3, 3).double()
    inputs, results = (x, y, square @ square.mT + torch.eye(3)), {}
    programs = {function.__name__: torch.export.export(Program(function), inputs) for function in (direct, private)}
    with gradops.patch():
        programs["patched"] = torch.export.export(Program(stock), inputs)
    programs |= {f"{name}_decomposed": programs[name].run_decompositions() for name in ("direct", "patched")}
    for name, program in programs.items():
        torch.export.save(program, buffer := io.BytesIO())
        (folder / f"{name}.pt2").write_bytes(without_paths(buffer.getvalue()))
        results[name] = results_of(program.module(), inputs)
    return results


def store_pickles(folder: Path) -> dict[str, Any]:
    layer: Any = nn.TransformerEncoderLayer(4, 2, 4, dropout=0, activation=gradops.mish)
    layer.functions = {
        f"{home.__name__}.{name}": getattr(home, name)
        for home in (gradops, linalg, inplace, gradops.distributions)
        for name in home.__all__
        if callable(getattr(home, name))
    }
    layer.prior = gradops.distributions.Gamma(torch.tensor(2.0), torch.tensor(3.0))
    layer.patches = [gradops.patch(), gradops.patch(only="tanh"), gradops.patch(skip="sqrt")]
    layer.factors = [linalg.slogdet(torch.eye(2)), linalg.inv_ex(torch.eye(2)), linalg.cholesky_ex(torch.eye(2))]
    with gradops.audit() as report:
        torch.zeros((), requires_grad=True).sqrt().backward()
    (finding,) = report.findings
    layer.finding = dataclasses.replace(finding, file="train.py")
    torch.save(layer, folder / "module.pt")
    x = torch.randn(3, 4)
    return {"module": {"input": x, "output": layer(x).detach()}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one in tests/released/stored/, named after the format")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    torch.save(store_programs(folder) | store_pickles(folder), folder / "results.pt")


if __name__ == "__main__":
    main()
