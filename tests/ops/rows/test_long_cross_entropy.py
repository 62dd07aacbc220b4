"""Rows of many classes have kernels of their own, which read the logits once in each pass."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, run_python, value_and_gradients
from op_table import FLOAT_TYPES

import gradops
from gradops import _C

CLASSES = 2051


def rows_and_labels(dtype):
    """Ordinary rows, and rows on each side of every bound of those kernels."""
    x, labels = 3 * torch.randn(40, CLASSES, dtype=torch.float64), torch.randint(CLASSES, (40,))
    gaps = [-700, -599, -100, -49, -47, -30, -24, 20, 24, 40, 80, 100, 600]
    for row, gap in enumerate(gaps):
        x[row] = x[row].clamp(max=0)
        x[row, labels[row]] = gap
    for row, offset in enumerate([190, -250, 3e4, -6e4], len(gaps)):
        x[row] += offset
    x[17] = 0
    x[18, ::2], labels[18] = -math.inf, 5
    labels[19], labels[20], labels[21] = -100, 0, CLASSES - 1
    if dtype != torch.float16:
        x[22] += 1e9
    return x.to(dtype), labels


def exact(x, labels):
    """In float64, with no 1 - p that could cancel."""
    x, is_label = x.double(), F.one_hot(labels.clamp(min=0), x.size(1)).bool()
    terms = (x - x.amax(1, keepdim=True)).exp()
    own, rest = (terms * is_label).sum(1, keepdim=True), (terms * ~is_label).sum(1, keepdim=True)
    gap = x.amax(1, keepdim=True) - x[is_label][:, None]
    loss = torch.where(gap == 0, (rest / own).log1p(), gap + (own + rest).log())
    counts = labels[:, None] >= 0
    return loss.where(counts, 0)[:, 0], (torch.where(is_label, -rest, terms) / (own + rest)).where(counts, 0)


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.T.contiguous().T], ids=["rows", "columns"])
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_each_entry_is_accurate(target, dtype, layout):
    x, labels = rows_and_labels(dtype)
    function = lambda x: gradops.cross_entropy(x, labels.to(target), reduction="none")  # noqa: E731
    got = value_and_gradients(function, [layout(x).to(target)], torch.ones(40, dtype=dtype, device=target))
    info = torch.finfo(dtype)
    # In float64 the truth's own x - max is rounded, by half a unit in the last place of up to 700.
    rtol = {torch.float64: 512, torch.float32: 4}.get(dtype, 1) * info.eps
    for ours, truth in zip(got, exact(x, labels), strict=True):
        assert ours.dtype == dtype
        torch.testing.assert_close(ours.cpu().double(), truth, rtol=rtol, atol=2 * info.tiny * info.eps)


@pytest.mark.parametrize("odd", [math.inf, -math.inf, math.nan])
def test_entries_that_are_not_finite_do_as_in_short_rows(target, odd):
    short, labels = torch.randn(32, 4, device=target), torch.zeros(32, dtype=torch.long, device=target)
    short[0, 0], short[1, 1], short[2, :2], short[3] = odd, odd, odd, odd
    function = lambda x: gradops.cross_entropy(x, labels, reduction="none")  # noqa: E731
    padded = lambda x: function(F.pad(x, (0, CLASSES), value=-math.inf))  # noqa: E731
    results = (value_and_gradients(f, [short], torch.ones_like(short[:, 0])) for f in (padded, function))
    torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.parametrize("options", [{}, {"reduction": "sum"}, {"weight": torch.rand(CLASSES).double()}], ids=list)
def test_every_mode_agrees_with_torch(options):
    x, direction = torch.randn(2, 2, CLASSES, 4, 4, dtype=torch.float64)
    labels = torch.randint(-1, CLASSES, (2, 4, 4)).index_fill(1, torch.tensor(0), -1)
    results = []
    for loss in (gradops.cross_entropy, F.cross_entropy):
        f = lambda x, loss=loss: loss(x, labels, ignore_index=-1, **options)  # noqa: E731
        results.append([
            value_and_gradients(f, [x], x.new_ones(())),
            torch.func.jvp(f, (x,), (direction,)),
            torch.autograd.functional.vhp(f, x, direction),
            torch.func.jvp(torch.func.grad(f), (x,), (direction,)),
            torch.vmap(torch.func.grad(f))(torch.stack([x, direction])),
            value_and_gradients(torch.compile(f, backend="aot_eager", fullgraph=True), [x], x.new_ones(())),
        ])  # fmt: skip
    torch.testing.assert_close(*results)
    by_hand = gradops.cross_entropy_backward(x.new_ones(()), x, labels, ignore_index=-1, **options)
    torch.testing.assert_close(by_hand if torch.is_tensor(by_hand) else by_hand[0], results[1][0][1])


def test_the_loss_of_halves_may_be_a_float():
    x, labels = torch.randn(32, CLASSES).bfloat16(), torch.randint(CLASSES, (32,))
    loss = torch.ops.gradops._cross_entropy_in_opmath(x, labels)
    torch.testing.assert_close(loss, F.cross_entropy(x.float(), labels))


def test_on_a_gpu_the_patch_copies_the_logits_only_before_a_write(device):
    _C.override_gpu_classes(routes_all=True, holds_for_all_devices=True)
    x, labels = torch.randn(128, CLASSES, device=device, requires_grad=True), torch.arange(128, device=device)
    expected = torch.autograd.grad(gradops.cross_entropy(x, labels), x)
    with gradops.patch(), torch.profiler.profile(record_shapes=True) as profile:
        loss = F.cross_entropy(logits := x * 1, labels)
    assert not [e for e in profile.events() if e.name == "aten::copy_" and e.input_shapes[0] == [128, CLASSES]]
    logits.detach()[5:9].zero_()
    assert_same(torch.autograd.grad(loss, x), expected)


def test_a_bad_label_stops_a_gpu(gpu):
    call = "gradops.cross_entropy(torch.zeros(2, 3).cuda(), torch.tensor([0, 3]).cuda()).item()"
    assert "device-side assert" in run_python(f"import torch, gradops; {call}").stderr
