"""The build backend of setuptools, which also asks for the torch and the nvcc that a wheel lacks."""

from cuda_toolkit import cuda_requirements
from find_torch import ANY_TORCH, find_torch, installing_python, no_torch
from setuptools.build_meta import *  # noqa: F403
from toolchain import check_machine


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    check_machine()
    if torch := find_torch():
        return cuda_requirements(torch)
    if installing_python():  # which is then known to have no torch
        return [ANY_TORCH, *cuda_requirements(None)]
    raise no_torch()


get_requires_for_build_editable = get_requires_for_build_wheel
