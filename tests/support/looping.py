"""What the tests of scan and find_root share."""

import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close


def scan_by_loop(step, state, *inputs, dim=0, reverse=False):
    rows, outputs = list(zip(*(x.unbind(dim) for x in inputs), strict=True)), []
    for row in reversed(rows) if reverse else rows:
        state, output = step(state, *row)
        outputs.append(output)
    outputs = outputs[::-1] if reverse else outputs
    if isinstance(output, tuple):
        return state, tuple(torch.stack(each, dim) for each in zip(*outputs, strict=True))
    return state, None if output is None else torch.stack(outputs, dim)


def flat(tree):
    if isinstance(tree, (tuple, list)):
        return [x for branch in tree for x in flat(branch)]
    return [] if tree is None else [tree]


def leaves(*shapes, device="cpu", dtype=torch.float64):
    return [(torch.rand(shape, device=device) + 0.2).to(dtype).requires_grad_() for shape in shapes]


def with_derivatives(results, inputs, order=1):
    """The results, and their derivatives along fixed directions."""
    found = latest = flat(results)
    for k in range(order):
        latest = [y for y in latest if y.requires_grad]
        directions = [torch.arange(y.numel(), device=y.device).cos().view(y.shape).to(y.dtype) for y in latest]
        latest = torch.autograd.grad(latest, inputs, directions, create_graph=k + 1 < order, materialize_grads=True)
        found = [*found, *latest]
    return found


def check_every_mode(function, inputs):
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True)
    batches = [torch.stack([x, 1.1 * x]).detach() for x in inputs]
    assert_close([y[1] for y in flat(torch.vmap(function)(*batches))], flat(function(*(1.1 * x for x in inputs))))

    def loss(*given):
        return sum(y.sin().sum() for y in flat(function(*given)))

    last = len(inputs) - 1
    wanted = torch.autograd.functional.hessian(loss, tuple(inputs))[last][last]
    for outer in (torch.func.jacfwd, torch.func.jacrev):
        for inner in (torch.func.jacfwd, torch.func.jacrev):
            assert_close(outer(inner(loss, last), last)(*inputs), wanted)
    per_sample = torch.vmap(torch.func.grad(loss, last))(*batches)
    assert_close(per_sample[0], torch.autograd.grad(loss(*inputs), inputs[last])[0])
