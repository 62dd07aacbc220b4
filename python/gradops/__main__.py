"""Run a script under gradops.patch() or gradops.audit(), or describe or test this build."""

import argparse
import atexit
import builtins
import dataclasses
import importlib.metadata
import importlib.util
import json
import math
import os
import pkgutil
import platform
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader, SourcelessFileLoader
from pathlib import Path
from typing import Any

import torch

import gradops
from gradops import _C, _build_info
from gradops._audit.report import Report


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
    run.add_argument(
        "--stabilize",
        action=argparse.BooleanOptionalAction,
        help="rescue formulas such as log(1 + exp(x)) (default)",
    )
    run.add_argument("--list-rewrites", action="store_true", help="at the end, print the formulas that were rescued")
    run.add_argument("--list-calls", action="store_true", help="at the end, print which calls were routed, or why not")
    audit = commands.add_parser("audit", help="run a script unchanged, then print where its gradients went wrong")
    audit.add_argument(
        "--min-share", type=float, default=0.1, help="the least share of a call's gradients whose lost digits count"
    )
    audit.add_argument("--json", type=Path, metavar="FILE", help="also write the findings there")
    audit.add_argument("--fail", action="store_true", help="exit with the status 1 if there are findings")
    for command in (run, audit):
        command.add_argument("-m", dest="is_module", action="store_true", help="the script is a module's name")
        command.add_argument("script", nargs=argparse.PARSER, help="the script, and its own arguments")
    commands.add_parser("info", help="print the build, the instruction set and CUDA support, for a bug report")
    selftest = commands.add_parser("selftest", help="check each family of kernels against torch, and time a few")
    selftest.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda takes the current GPU")
    return parser


def _find_main(name: str, is_module: bool) -> ModuleSpec:
    """The code that `python NAME` or `python -m NAME` would run."""
    if is_module:
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{name}.__main__")
    elif (finder := pkgutil.get_importer(os.path.abspath(name))) is not None:  # a folder or a zip file
        sys.path[0] = os.path.abspath(name)
        spec = finder.find_spec("__main__")
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(name))
        loader = (SourcelessFileLoader if name.endswith(".pyc") else SourceFileLoader)(
            "__main__", os.path.abspath(name)
        )
        spec = importlib.util.spec_from_file_location("__main__", loader.path, loader=loader)
    if spec is None:
        raise SystemExit(f"python -m gradops: found no code to run in {name!r}")
    return spec


def _run_as_main(command: list[str], is_module: bool) -> None:
    """runpy would take the script's module away at its last line, where its threads and `atexit` may still need it."""
    sys.argv = command
    spec: Any = _find_main(command[0], is_module)
    main = sys.modules["__main__"] = importlib.util.module_from_spec(spec)
    main.__name__ = "__main__"
    if is_module:
        sys.argv[0] = spec.origin
    elif sys.path[0] != os.path.abspath(command[0]):
        main.__spec__ = main.__package__ = None  # as in any script. multiprocessing then finds it by its file
    vars(main)["__builtins__"] = builtins
    if main.__spec__ is None and isinstance(spec.loader, SourceFileLoader):  # get_code might find stale bytecode
        exec(spec.loader.source_to_code(spec.loader.get_data(spec.origin), spec.origin), vars(main))
    else:
        exec(spec.loader.get_code(spec.name), vars(main))


def _print_table(report: object) -> None:
    """A file's name may have letters that the terminal's encoding lacks."""
    stream = sys.stderr if sys.stdout.closed else sys.stdout
    encoding = stream.encoding or "utf-8"
    print(str(report).encode(encoding, "backslashreplace").decode(encoding), file=stream)


def _write_json(report: Report, path: Path) -> None:
    """JSON has no NaN or infinity, so those are strings."""
    findings = [
        dataclasses.asdict(finding) | {"sample": [x if math.isfinite(x) else str(x) for x in finding.sample]}
        for finding in report.findings
    ]
    path.write_text(json.dumps({"findings": findings}, indent=2) + "\n")


def _main(arguments: list[str]) -> None:
    parser = _make_parser()
    options = parser.parse_args(arguments)
    if options.command == "info":
        print(_describe_build())
        return
    if options.command == "selftest":
        from gradops._selftest.running import selftest  # it fuses and patches as it loads

        print(f"```\n{_describe_build()}\n```\n")
        if options.device == "cuda" and not torch.cuda.is_available():
            parser.error("--device cuda: torch sees no GPU")
        if options.device == "cuda" and not _build_info.CUDA:
            parser.error("--device cuda: gradops was built without its CUDA kernels")
        raise SystemExit(not selftest(torch.device(options.device)))
    if not options.is_module and not os.path.exists(options.script[0]):
        parser.error(f"there is no script {options.script[0]!r}")
    try:
        if options.command == "run":
            scope: gradops.patch | gradops.audit = gradops.patch(
                only=options.only, skip=options.skip, exact_tails=options.exact_tails, stabilize=options.stabilize
            )
        else:
            scope = gradops.audit(min_share=options.min_share)
            if options.json:  # a wrong path should show before the run, and the script may change the folder
                options.json = options.json.resolve()
                options.json.write_text("")
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if isinstance(scope, gradops.audit):
        atexit.register(_print_table, scope.report)  # after the script's threads, and after its traceback if it fails
        if options.json:
            atexit.register(_write_json, scope.report, options.json)
    else:
        if options.list_calls:
            atexit.register(lambda: _print_table(scope.calls))
        if options.list_rewrites:
            nothing = "gradops: no formula was rescued"
            atexit.register(lambda: _print_table("\n".join(map(str, scope.rewrites)) or nothing))
    scope.install()
    try:
        _run_as_main(options.script, options.is_module)
    except SystemExit as end:
        if end.code:
            raise
    if isinstance(scope, gradops.audit) and options.fail and scope.report.findings:
        raise SystemExit(1)


if __name__ == "__main__":
    _main(sys.argv[1:])
