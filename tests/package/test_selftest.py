import dataclasses

import pytest
import torch

import gradops
from gradops import _C
from gradops.__main__ import _main
from gradops._selftest import checks, running


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as end:
        _main(["selftest", *arguments])
    return end.value.code, capsys.readouterr()


def test_it_holds(target, capsys, monkeypatch):
    if _C.instruction_set() == "cuda-simulator":
        monkeypatch.setattr(running, "_speed_up", lambda check, device: 1.0)  # which would take minutes there
    status, printed = run(capsys, "--device", target)
    assert not status, printed.out
    assert f"All {len(checks.CHECKS)} checks hold" in printed.out


def test_it_has_every_family_of_rules():
    assert {check.family for check in checks.CHECKS} - {""} == {rule.family for rule in _C.rules()}


@pytest.mark.parametrize(
    "faulty",
    [
        lambda x: gradops.tanh(x) * 1.001,
        lambda x: gradops.tanh(x) + (x - x.detach()) / 1000,
        lambda x: gradops.tanh(x).where(x < 0.79, torch.nan),
        lambda x: gradops.tanh(x, x),
    ],
    ids=["value", "gradient", "nan", "error"],
)
def test_a_mismatch_is_named_and_fails(faulty, capsys, monkeypatch):
    (tanh,) = [check for check in checks.CHECKS if check.name == "tanh"]
    monkeypatch.setattr(running, "CHECKS", [dataclasses.replace(tanh, ours=faulty), checks.CHECKS[0]])
    status, printed = run(capsys)
    assert status == 1 and printed.out.endswith("FAILED: tanh\n") and "| div |" in printed.out


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_without_a_gpu(capsys):
    status, printed = run(capsys, "--device", "cuda")
    assert status == 2 and "torch sees no GPU" in printed.err
