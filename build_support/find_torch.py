"""Finds the torch that will load the extension, even from inside an isolated build."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

OLDEST = (2, 11)
ANY_TORCH = "torch>={}.{}".format(*OLDEST)
DESCRIBE = """
import importlib.metadata, importlib.util, json
facts = None
if importlib.util.find_spec("torch"):
    import torch
    release = next((x.version for x in importlib.metadata.distributions(name="torch")), torch.__version__)
    facts = dict(version=torch.__version__, release=release, folder=torch.__path__[0], cuda=torch.version.cuda)
print(json.dumps(facts))
"""


@dataclass(frozen=True)
class Python:
    executable: str
    environment: dict[str, str]

    def ask(self, script: str) -> str:
        """The last line that a script prints."""
        result = subprocess.run([self.executable, "-c", script], env=self.environment, capture_output=True, text=True)
        if result.returncode != 0:
            raise SystemExit(f"gradops: a question to the torch of {self.executable} failed:\n{result.stderr}")
        return result.stdout.splitlines()[-1]


@dataclass(frozen=True)
class Torch:
    python: Python
    version: str  # as torch tells it: 2.14.1+cu130
    release: str  # as pip knows it, which for a wheel from PyPI is 2.14.1
    folder: str
    cuda: str | None


def installing_python() -> Python | None:
    """The one that runs pip or `build`, if it has isolated this build. Other tools leave no trace of theirs."""
    outside = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    if "pip-build-env" in os.environ.get("PYTHONPATH", ""):
        return Python(sys.executable, outside)
    record = Path(sys.prefix, "pyvenv.cfg")
    # From Python 3.11 on, a virtual environment records which Python made it.
    is_temporary = record.parent.name.startswith(("pip-build-env-", "build-env-")) and record.exists()
    if is_temporary and (maker := re.search(r"^command = (.+?) -m venv ", record.read_text(), re.MULTILINE)):
        return Python(maker[1], outside)
    return None


def find_torch() -> Torch | None:
    """That of the environment that is being installed into, or else the build's own."""
    for python in [installing_python(), Python(sys.executable, dict(os.environ))]:
        if python and (facts := json.loads(python.ask(DESCRIBE))):
            torch = Torch(python, **facts)
            if tuple(map(int, re.findall(r"\d+", torch.version)[:2])) < OLDEST:
                raise SystemExit(f"gradops: needs {ANY_TORCH}, but {torch.folder} is {torch.version}")
            return torch
    return None


def no_torch() -> SystemExit:
    """A torch that this build fetched for itself might not be the one that will load it."""
    by_uv = "UV" in os.environ
    pip = "uv pip" if by_uv else "pip"
    message = f"""gradops: the extension is built for one exact torch, and this build sees none.
Install {ANY_TORCH} if you have not, and then let the build see it (with your path or URL of gradops for the dot):

    {pip} install "setuptools>=70.1" "cmake>=3.25.2" ninja pybind11
    {pip} install --no-build-isolation --no-cache-dir .
"""
    in_project = """
With `uv add` or `uv sync`, name your project's release of torch in its pyproject.toml instead, such as:

    [tool.uv.extra-build-dependencies]
    gradops = ["torch==2.13.0"]
"""
    return SystemExit(message + in_project * by_uv)
