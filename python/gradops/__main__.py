"""Run a script under gradops.patch() or gradops.audit(), or describe this build."""

import argparse
import atexit
import importlib.metadata
import os
import platform
import runpy
import sys

import torch

import gradops
from gradops import _C, _build_info


def _describe_build() -> str:
    try:
        version = importlib.metadata.version("gradops")
    except importlib.metadata.PackageNotFoundError:
        version = "not installed by pip"
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    facts = {
        "gradops": f"{version}, in {os.path.dirname(gradops.__file__)}",
        "built for torch": _build_info.TORCH_VERSION,
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "instruction set": f"{_C.instruction_set()} (this CPU can run {', '.join(_C.instruction_sets())})",
        "threads": torch.get_num_threads(),
        "CUDA kernels": "built" if _build_info.CUDA else "not built",
        "CUDA in torch": torch.version.cuda or "none",
        "GPUs": ", ".join(gpus) or "none",
    }
    return "\n".join(f"{name + ':':17}{fact}" for name, fact in facts.items())


def _names(text: str) -> list[str]:
    return text.split(",")


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m gradops", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run a script with its ops routed to gradops")
    run.add_argument("--only", type=_names, action="extend", metavar="OP,OP", help="route only these ops")
    run.add_argument("--skip", type=_names, action="extend", metavar="OP,OP", help="leave these ops to torch")
    run.add_argument("--exact-tails", action="store_true", help="give sigmoid, tanh and the like their exact slopes")
    audit = commands.add_parser("audit", help="run a script unchanged, then print where its gradients went wrong")
    audit.add_argument(
        "--min-share", type=float, default=0.1, help="the least share of a call's gradients whose lost digits count"
    )
    for command in (run, audit):
        command.add_argument("-m", dest="is_module", action="store_true", help="the script is a module's name")
        command.add_argument("script", nargs=argparse.PARSER, help="the script, and its own arguments")
    commands.add_parser("info", help="print the build, the instruction set and CUDA support, for a bug report")
    return parser


def _run_as_main(command: list[str], is_module: bool) -> None:
    sys.argv = command
    if is_module:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(command[0]))
        runpy.run_path(os.path.abspath(command[0]), run_name="__main__")


def _main(arguments: list[str]) -> None:
    parser = _make_parser()
    options = parser.parse_args(arguments)
    if options.command == "info":
        print(_describe_build())
        return
    if not options.is_module and not os.path.exists(options.script[0]):
        parser.error(f"there is no script {options.script[0]!r}")
    try:
        if options.command == "run":
            scope: gradops.patch | gradops.audit = gradops.patch(
                only=options.only, skip=options.skip, exact_tails=options.exact_tails
            )
        else:
            scope = gradops.audit(min_share=options.min_share)
    except ValueError as error:
        parser.error(str(error))
    if isinstance(scope, gradops.audit):
        atexit.register(print, scope.report)  # after the script's threads, and after its traceback if it fails
    scope.install()
    _run_as_main(options.script, options.is_module)


if __name__ == "__main__":
    _main(sys.argv[1:])
