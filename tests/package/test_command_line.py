"""python -m gradops"""

import json
import os
import re
import subprocess
import sys

import pytest
import torch

from gradops import _C, _build_info
from gradops.__main__ import _main

SCRIPT = """\
import sys, threading, torch
from beside import ORIGIN

def step():
    x = torch.tensor(ORIGIN, requires_grad=True)
    (torch.hypot(x, x) + torch.tanh(x + 10)).backward()
    print(__name__, sys.argv[1:], x.grad.item())

threading.Thread(target=step).start() if "--late" in sys.argv else step()
sys.exit(3)
"""


@pytest.fixture
def gradops_command(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").write_text(SCRIPT)
    (tmp_path / "code/beside.py").write_text("ORIGIN = 0.0")

    def run(*arguments, folder=".", **variables):
        command, environment = [sys.executable, "-m", "gradops", *arguments], os.environ | variables
        return subprocess.run(
            command, cwd=tmp_path / folder, env=environment, capture_output=True, text=True, timeout=600
        )

    return run


def test_audit_reports_on_a_script_that_fails_and_on_its_threads(gradops_command):
    result = gradops_command("audit", "code/train.py", "--late", "--help")
    assert result.returncode == 3, result.stderr
    assert "__main__ ['--late', '--help'] nan\n" in result.stdout
    assert re.search(r"^code/train.py:6 +hypot +NaN gradient", result.stdout, re.MULTILINE)


def test_run_takes_a_module_and_options(gradops_command):
    result = gradops_command("run", "--skip", "tanh,exp", "-m", "train", "--skip", folder="code")
    assert (result.returncode, result.stdout) == (3, "__main__ ['--skip'] 0.0\n"), result.stderr


@pytest.mark.parametrize(("at", "status"), [(0.0, 1), (0.5, 0)])
def test_audit_for_ci(gradops_command, tmp_path, at, status):
    script = f"import os, torch\nos.chdir('code')\ntorch.tensor({at}, requires_grad=True).log().backward()\nexit(0)"
    (tmp_path / "log.py").write_text(script)
    assert gradops_command("audit", "--json", "found.json", "--fail", "log.py").returncode == status
    findings = json.loads((tmp_path / "found.json").read_text())["findings"]
    assert [(finding["op"], finding["line"], finding["sample"]) for finding in findings] == [("log", 3, [0])] * status


def test_run_stabilizes_and_lists_the_rewrites(gradops_command, tmp_path):
    (tmp_path / "soft.py").write_text("import torch\nprint(torch.tensor(120.0).exp().log1p().item())")
    result = gradops_command("run", "--stabilize", "--list-rewrites", "soft.py")
    assert re.fullmatch(r"120.0\n.*soft.py:2: log\(1 \+ exp\(x\)\) -> softplus \(calls: 1\)\n", result.stdout), result


def test_run_lists_the_calls(gradops_command, tmp_path):
    (tmp_path / "two.py").write_text("import torch\ntorch.ones(2, requires_grad=True).tanh().sqrt()")
    lines = gradops_command("run", "--skip", "sqrt", "--list-calls", "two.py").stdout.splitlines()
    assert sorted(line.split()[:3] for line in lines[1:]) == [["sqrt", "0", "1"], ["tanh", "1", "0"]]


LATE_PICKLES = """\
import atexit, pickle, sys, threading
class Net: pass
def save(when): print(when, type(pickle.loads(pickle.dumps(Net()))) is Net, sys.argv[1:])
atexit.register(save, "exit")
threading.Thread(target=lambda: threading.main_thread().join() or save("thread")).start()
"""


@pytest.mark.parametrize(
    "spelling", [["code/__main__.py"], ["code"], ["-m", "code_too"]], ids=["file", "folder", "package"]
)
def test_the_script_is_main_until_the_process_ends(gradops_command, tmp_path, spelling):
    (tmp_path / "code_too").mkdir()
    for folder in ["code", "code_too"]:
        (tmp_path / folder / "__main__.py").write_text(LATE_PICKLES)
    result = gradops_command("run", *spelling, "x")
    assert result.stdout == "thread True ['x']\nexit True ['x']\n", result.stderr


def test_the_table_survives_an_encoding_that_lacks_its_letters(gradops_command, tmp_path):
    (tmp_path / "code/train.py").rename(tmp_path / "code/\u03b1.py")
    result = gradops_command("audit", "code/\u03b1.py", PYTHONIOENCODING="ascii")
    assert re.search(r"^code/\\u03b1.py:6 +hypot", result.stdout, re.MULTILINE), result.stderr


def test_a_script_leaves_no_bytecode_that_could_go_stale(gradops_command, tmp_path):
    (tmp_path / "alone.py").write_text("print(__builtins__.__name__)")
    assert gradops_command("run", "alone.py", PYTHONDONTWRITEBYTECODE="").stdout == "builtins\n"
    assert not (tmp_path / "__pycache__").exists()


def test_info(capsys):
    _main(["info"])
    facts = dict(re.findall(r"(.*?): +(.*)", capsys.readouterr().out))
    assert facts["built for torch"] == torch.__version__
    assert facts["instruction set"].startswith(_C.instruction_set())
    assert facts["CUDA kernels"] == ("built" if _build_info.CUDA else "not built")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required"),
        (["audit"], "required: script"),
        (["run", "missing.py"], "there is no script 'missing.py'"),
        (["run", "--only", "sqr", __file__], "did you mean 'sqrt'"),
        (["audit", "--min-share", "2", __file__], "min_share must be"),
    ],
)
def test_bad_usage(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        _main(arguments)
    assert message in capsys.readouterr().err


# The thread ends just before Python does. With this interval it does not get the GIL again until Python is exiting.
LAST_THREAD = """\
import sys, threading, time
class Late:
    def __del__(self, sleep=time.sleep): sleep(0.2)
late = Late()
sys.setswitchinterval(30)
threading.Thread(target=lambda: threading.main_thread().join()).start()
"""


def test_an_audited_thread_may_end_just_before_python_does():
    script = "import gradops\ngradops.audit().install()\n" + LAST_THREAD
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=600)
    assert (result.returncode, result.stderr) == (0, "")
