"""Translate a PTX module to C: its functions and statements. The C stands on machine.h.

Every `.param` becomes a pointer to bytes, so arguments and results need no types.
"""

import re

from .instructions import UnknownPtxError, c_name, instruction

HEADER = re.compile(r"\s*\.version \S+\s+\.target \w+\s+\.address_size 64")
FUNCTION = re.compile(
    r"\s*(?:\.visible |\.weak )?\.(?:entry|func)\s+(?:\((?P<result>[^)]*)\))?\s*(?P<name>[\w$]+)\s*"
    r"\((?P<parameters>[^)]*)\)\s*(?:;|\{(?P<body>.*?)\n\})",
    re.DOTALL,
)
# A brace, a label, or all up to a semicolon. Whatever is left over matches too, and is then refused.
STATEMENT = re.compile(r"[{}]|[\w$]+:|[^\s;][^;]*")
PROBE = re.compile(r"_ZN7gradops9ptx_check5probeILi(\d+)ELi(\d+)ELi(\d+)EE")


def declaration(text: str) -> str:
    if found := re.fullmatch(r"\.reg \.\w+ (%\w+)<(\d+)>", text):
        return f"Register {', '.join(c_name(f'{found[1]}{k}') for k in range(int(found[2])))};"
    if found := re.fullmatch(r"\.reg \.\w+ (%?\w+)", text):
        return f"Register {c_name(found[1])};"
    if found := re.fullmatch(r"\.(?:param|local) \.align (\d+) \.b8 (\w+)\[(\d+)\]", text):
        return f"_Alignas({found[1]}) unsigned char {c_name(found[2])}[{found[3]}];"
    if found := re.fullmatch(r"\.param \.[bf](32|64) (\w+)", text):
        return f"unsigned char {c_name(found[2])}[{found[1]} / 8];"
    if text == '.pragma "nounroll"':
        return ""
    raise UnknownPtxError(text)


def statement(text: str) -> str:
    if text in ("{", "}"):
        return text
    if text.endswith(":"):
        return f"{c_name(text[:-1])}:;"
    if text.startswith("."):
        return declaration(text)
    if guarded := re.fullmatch(r"@(!?)(%\w+) (.*)", text):
        return f"if ({guarded[1]}{c_name(guarded[2])}.pred) {{ {instruction(guarded[3])} }}"
    return instruction(text)


def function(found: re.Match[str]) -> str:
    parameters = re.findall(r"([\w$]+)(?:\[\d+\])?\s*,", f"{found['result'] or ''},{found['parameters']},")
    head = f"static void {c_name(found['name'])}({', '.join(f'void* {c_name(name)}' for name in parameters)})"
    if found["body"] is None:
        return head + ";"
    statements = (statement(" ".join(text.split())) for text in STATEMENT.findall(found["body"]))
    return "\n".join([head + " {", *statements, "}"])


def translate(ptx: str) -> str:
    """The module in C, and the table `ptx_probes` of its kernels."""
    ptx = re.sub(r"//.*", "", ptx).rstrip()
    parts, probes, position = ['#include "machine.h"', '#include "ptx_probes.h"'], [], 0
    while position < len(ptx):
        if found := FUNCTION.match(ptx, position):
            parts.append(function(found))
            if found["body"] is not None and (probe := PROBE.match(found["name"])):
                probes.append(f"{{{', '.join(probe.groups())}, {c_name(found['name'])}}},")
        elif not (found := HEADER.match(ptx, position)):
            raise UnknownPtxError(ptx[position:].lstrip().partition("\n")[0])
        position = found.end()
    table = ["const struct PtxProbe ptx_probes[] = {", *probes, "};", f"const int ptx_probe_count = {len(probes)};"]
    return "\n".join([*parts, *table, ""])
