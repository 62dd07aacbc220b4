"""What the build decides before it compiles, with stand-ins for torch and the compilers."""

import email
import importlib
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
import venv
from pathlib import Path

import pytest

import gradops

ROOT = Path(__file__).resolve().parents[2]
SITE = f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def program(path, output):
    write(path, f"#!/bin/sh\nprintf '{output}'\n").chmod(0o755)
    return path


def add_package(site, name, version, *files):
    record = site / f"{name.replace('-', '_')}-{version}.dist-info"
    write(record / "METADATA", f"Name: {name}\nVersion: {version}\n")
    write(record / "RECORD", "".join(f"{file},,\n" for file in files))


def add_torch(site, version="2.13.0+cpu", release=None, cuda=None):
    write(site / "torch/__init__.py", f"__version__ = {version!r}\nclass version: cuda = {cuda!r}\n")
    add_package(site, "torch", release or version)


@pytest.fixture
def backend(monkeypatch, tmp_path):
    """On a machine with GCC 11 and no nvcc, in the empty environment tmp_path/user."""
    monkeypatch.setattr(sys, "path", [str(ROOT / "build_support"), *sys.path])
    module = importlib.import_module("backend")
    monkeypatch.setattr(sys, "path", [sys.path[0], str(tmp_path / "user" / SITE)])
    for name in ["PYTHONPATH", "UV", "CXX", "CUDA_PATH", "GRADOPS_CUDA"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.setenv("PATH", str(program(tmp_path / "bin/c++", "#define __GNUC__ 11").parent))
    enter(monkeypatch, tmp_path / "user")
    return module


@pytest.fixture
def site(tmp_path):
    return tmp_path / "user" / SITE


def enter(monkeypatch, folder):
    venv.create(folder, symlinks=True)
    monkeypatch.setattr(sys, "executable", str(folder / "bin/python"))
    monkeypatch.setattr(sys, "prefix", str(folder))


def test_pip_sees_the_users_torch(backend, site, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/pip-build-env-x/site")
    assert backend.get_requires_for_build_wheel() == ["torch>=2.11", "cuda-toolkit[nvcc,cccl]"]
    add_torch(site)
    assert backend.get_requires_for_build_wheel() == []


@pytest.mark.skipif(sys.version_info < (3, 11), reason="an environment does not record which Python made it")
@pytest.mark.parametrize("name", ["pip-build-env-x", "build-env-x"])
def test_a_temporary_environment_leads_to_the_users_torch(backend, site, monkeypatch, tmp_path, name):
    add_torch(site)
    enter(monkeypatch, tmp_path / name)
    assert backend.find_torch().folder == str(site / "torch")
    assert backend.get_requires_for_build_editable() == []


@pytest.mark.parametrize(("variable", "pip"), [("UV", "uv pip"), ("OTHER_TOOL", "pip")])
def test_a_build_that_cannot_see_torch_stops(backend, site, monkeypatch, tmp_path, variable, pip):
    add_torch(site)
    enter(monkeypatch, tmp_path / "hidden")
    monkeypatch.setenv(variable, "1")
    with pytest.raises(SystemExit, match=f"\n +{pip} install --no-build-isolation"):
        backend.get_requires_for_build_wheel()


def test_an_old_or_broken_torch_is_not_replaced(backend, site, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/pip-build-env-x/site")
    add_torch(site, "2.9.1")
    with pytest.raises(SystemExit, match=r"needs torch>=2\.11, but .* is 2\.9\.1"):
        backend.get_requires_for_build_wheel()
    write(site / "torch/__init__.py", "raise ImportError('no libcudnn')")
    with pytest.raises(SystemExit, match="no libcudnn"):
        backend.get_requires_for_build_wheel()


@pytest.mark.parametrize("nvcc", [None, "12.8", "13.0"])
def test_nvcc_comes_from_a_wheel_unless_the_machine_has_one_that_suits(backend, site, tmp_path, nvcc):
    add_torch(site, "2.16.0+cu132", cuda="13.2")
    if nvcc:
        program(tmp_path / "bin/nvcc", f"Cuda compilation tools, release {nvcc}, V{nvcc}.0")
    assert backend.get_requires_for_build_wheel() == ([] if nvcc == "13.0" else ["cuda-toolkit[nvcc,cccl]==13.2.*"])
    add_package(site, "nvidia-cuda-nvcc", "13.2.0", program(site / "nvidia/cu13/bin/nvcc", "release 13.2,"))
    assert backend.get_requires_for_build_wheel() == []


def test_gpu_kernels_are_left_out_only_on_request(backend, site, monkeypatch):
    add_torch(site, "2.11.0+cu128", cuda="12.8")
    with pytest.raises(SystemExit, match=r"CUDA Toolkit 12\.8 .* GRADOPS_CUDA=0"):
        backend.get_requires_for_build_wheel()
    monkeypatch.setenv("GRADOPS_CUDA", "0")
    assert backend.get_requires_for_build_wheel() == []


def test_an_unisolated_build_names_the_wheels_of_nvcc(backend, site):
    add_torch(site, "2.14.1+cu130", cuda="13.0")
    with pytest.raises(SystemExit, match=r'pip install "cuda-toolkit\[nvcc,cccl\]==13\.0\.\*".* GRADOPS_CUDA=0'):
        sys.modules["cuda_toolkit"].cuda_options(backend.find_torch())


@pytest.mark.parametrize("name", ["cmake", "ninja"])
def test_the_environments_own_tools_come_before_the_path(backend, site, tmp_path, name):
    find_program = sys.modules["toolchain"].find_program
    with pytest.raises(SystemExit, match=f"pip install {name}"):
        find_program(name)
    assert str(program(tmp_path / "bin" / name, "")) == find_program(name)
    add_package(site, name, "4.0", f"../../../bin/{name}")
    assert str(program(tmp_path / "user/bin" / name, "")) == find_program(name)


@pytest.mark.parametrize(
    ("macros", "fault"),
    [
        ("#define __GNUC__ 10", "GCC 10"),
        ("#define __GNUC__ 4\n#define __clang_major__ 14", "Clang 14"),
        ("#define __GNUC__ 4\n#define __clang_major__ 15", None),
        ("", "missing"),
    ],
)
def test_compilers(backend, monkeypatch, tmp_path, macros, fault):
    monkeypatch.setenv("CXX", f"{program(tmp_path / 'compiler', macros)} -m64")
    if not fault:
        return backend.check_machine()
    with pytest.raises(SystemExit, match=rf"needs Clang 15\+ or GCC 11\+, but .* is {fault}"):
        backend.get_requires_for_build_wheel()


@pytest.mark.parametrize(
    ("system", "processor", "builds"),
    [("Linux", "aarch64", True), ("Darwin", "arm64", True), ("Linux", "ppc64le", False), ("Windows", "AMD64", False)],
)
def test_systems(backend, monkeypatch, system, processor, builds):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: processor)
    if builds:
        return backend.check_machine()
    with pytest.raises(SystemExit, match=f"not on {system} for {processor}"):
        backend.get_requires_for_build_wheel()


def test_a_wheel_names_its_torch_and_an_sdist_does_not(tmp_path):
    pytest.importorskip("setuptools", minversion="70.1")
    source = tmp_path / "source"
    shutil.copytree(ROOT / "build_support", source / "build_support")
    write(source / "python/gradops/__init__.py", f'__version__ = "{gradops.__version__}"')
    for name in ["setup.py", "pyproject.toml", "MANIFEST.in", "README.md"]:
        shutil.copy(ROOT / name, source)
    add_torch(tmp_path / "site", "2.14.1+cu130", release="2.14.1", cuda="13.0")

    def call(hook, folder, cuda=""):
        results = tempfile.mkdtemp(dir=tmp_path)
        script = f"import backend; print(backend.{hook}({results!r}))"
        environment = {**os.environ, "PYTHONPATH": f"{tmp_path}/site:build_support", "GRADOPS_CUDA": cuda}
        output = subprocess.check_output([sys.executable, "-c", script], cwd=folder, env=environment, text=True)
        return Path(results, output.splitlines()[-1])

    def facts(path):
        fields = email.message_from_string(path.read_text())
        return fields["Version"], fields["Requires-Dist"]

    def facts_of_wheel(folder, cuda=""):
        return facts(call("prepare_metadata_for_build_wheel", folder, cuda) / "METADATA")

    version, pin = facts_of_wheel(source)
    general, tag = version.split("+")
    assert (general, tag, pin) == (gradops.__version__, "torch2.14.1.cu130", "torch==2.14.1")
    assert facts_of_wheel(source, cuda="0") == (f"{version}.nocuda", pin)
    with tarfile.open(call("build_sdist", source)) as sdist:
        sdist.extraction_filter = getattr(tarfile, "data_filter", None)
        sdist.extractall(tmp_path)
    assert facts(tmp_path / f"gradops-{general}/PKG-INFO") == (general, "torch>=2.11")
    assert facts_of_wheel(tmp_path / f"gradops-{general}") == (general, pin)
