"""A wheel names the one torch that it works with. An sdist suits any."""

import re
from typing import Any

from cuda_toolkit import wanted_cuda
from find_torch import ANY_TORCH, Torch


def metadata(version: str, torch: Torch | None, from_sdist: bool) -> dict[str, Any]:
    """Arguments of setup()."""
    if torch is None:
        return {"version": version, "install_requires": [ANY_TORCH]}
    tag = "torch" + re.sub(r"[\W_]", ".", torch.version) + (".nocuda" if torch.cuda and not wanted_cuda(torch) else "")
    pin = {"install_requires": [f"torch=={torch.release}"]}
    if from_sdist:  # pip drops an sdist whose version changes, so the tag goes where a build's number would
        return {"version": version, "options": {"bdist_wheel": {"build_number": f"0{tag}"}}, **pin}
    return {"version": f"{version}+{tag}", **pin}
