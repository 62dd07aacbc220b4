"""What each PTX instruction does, as a statement in C.

An instruction is known only with the modifiers that are spelled out here, since each can change a result: ptxas may
fuse a `mul.f32` that lacks `.rn`, for example.
"""

import re

FLOATS = {"f32", "f64"}
INTEGERS = {f"{kind}{width}" for kind in "sub" for width in (8, 16, 32, 64)}
NUMBERS = FLOATS | INTEGERS
OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
ROUNDINGS = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
FLOAT_COMPARISONS = {
    **{name: f"{{0}} {relation} {{1}}" for name, relation in RELATIONS.items()},
    **{f"{name}u": f"isunordered({{0}}, {{1}}) || {{0}} {relation} {{1}}" for name, relation in RELATIONS.items()},
    "ne": "islessgreater({0}, {1})",  # C's != is true of NaN
    "nan": "isunordered({0}, {1})",
    "num": "!isunordered({0}, {1})",
}


class UnknownPtxError(Exception):
    """PTX whose meaning is not written down here."""


def c_name(name: str) -> str:
    return "ptx_" + name.replace("%", "_").replace("$", "_")


def width_of(kind: str) -> int:
    return int(kind[1:])


def bits_of(kind: str) -> str:
    """The type that moves a `kind` without looking at it, and so keeps a NaN's bits."""
    return f"b{width_of(kind)}" if kind in FLOATS else kind


def read(operand: str, kind: str) -> str:
    if re.fullmatch(r"%\w+", operand):
        return f"{c_name(operand)}.{kind}"
    if re.fullmatch(r"0f[\dA-F]{8}|0d[\dA-F]{16}", operand):
        return f"(Register){{0x{operand[2:]}ull}}.{kind}"
    if re.fullmatch(r"-?\d+U?|0x[\dA-Fa-f]+U?", operand) and kind not in FLOATS:
        return f"({kind}){operand.removesuffix('U')}ull"
    if re.fullmatch(r"[A-Za-z_$][\w$]*", operand) and kind in ("u64", "b64"):  # the address of a variable
        return f"(u64){c_name(operand)}"
    raise UnknownPtxError(operand)


def write(register: str, kind: str, value: str) -> str:
    if kind == "f32":
        return f"{c_name(register)}.f32 = with_gpu_nan({value});"
    if kind in ("f64", "pred"):
        return f"{c_name(register)}.{kind} = {value};"
    return f"{c_name(register)}.u64 = ({kind})({value});"  # the register may be wider than the type


def elements(operand: str) -> list[str]:
    return operand.strip("{}").replace(" ", "").split(",")


def memory(operand: str, kind: str, index: int) -> str:
    if not (found := re.fullmatch(r"\[([%\w$]+)(?:\+(-?\d+))?\]", operand)):
        raise UnknownPtxError(operand)
    return f"((Memory*)({read(found[1], 'u64')} + {int(found[2] or 0) + index * width_of(kind) // 8}))->{kind}"


# The type of the result, those of the operands, and an expression in them.
Formula = tuple[str, list[str], str]


def float_formula(operation: list[str], kind: str) -> Formula | None:
    suffix = "f" if kind == "f32" else ""
    match operation:
        case ["add" | "sub" | "mul" | "div" as name, "rn"]:
            return kind, [kind] * 2, f"{{0}} {OPERATORS[name]} {{1}}"
        case ["fma", "rn"]:
            return kind, [kind] * 3, f"fma{suffix}({{0}}, {{1}}, {{2}})"
        case ["rcp", "rn"]:
            return kind, [kind], "1 / {0}"
        case ["sqrt", "rn"]:
            return kind, [kind], f"sqrt{suffix}({{0}})"
        case ["rcp" | "ex2" as name, "approx", "ftz"] if kind == "f32":
            return kind, [kind], f"estimate_{name}({{0}})"
        case ["neg"]:
            return kind, [kind], "-{0}"
        case ["abs"]:
            return kind, [kind], f"fabs{suffix}({{0}})"
        case ["min" | "max" as name]:
            return kind, [kind] * 2, f"float_{name}({{0}}, {{1}})"
        case ["setp", relation] if relation in FLOAT_COMPARISONS:
            return "pred", [kind] * 2, FLOAT_COMPARISONS[relation]
        case ["cvt", rounding, to] if rounding in ROUNDINGS and to == kind:
            return to, [kind], f"{ROUNDINGS[rounding]}{suffix}({{0}})"
        case ["cvt", rounding, "s32"] if rounding in ROUNDINGS:
            return "s32", [kind], f"saturate_s32({ROUNDINGS[rounding]}{suffix}({{0}}))"
        case ["cvt", "rn", "f32" as to] | ["cvt", "f64" as to]:
            return to, [kind], "{0}"
    return None


def integer_formula(operation: list[str], kind: str) -> Formula | None:
    width, is_signed = width_of(kind), kind[0] == "s"
    match operation:
        case ["add" | "sub" | "div" | "rem" | "and" | "or" | "xor" as name] | ["mul" as name, "lo"]:
            return kind, [kind] * 2, f"{{0}} {OPERATORS[name]} {{1}}"
        case ["mul", "wide"] if kind == "u32":
            return "u64", [kind] * 2, "(u64){0} * {1}"
        case ["shf", "l", "wrap"] if kind == "b32":
            return kind, [kind, kind, "u32"], "((u64){1} << 32 | {0}) << ({2} & 31) >> 32"
        case ["mad", "lo"]:
            return kind, [kind] * 3, "{0} * {1} + {2}"
        case ["neg"]:
            return kind, [kind], "-{0}"
        case ["not"]:
            return kind, [kind], "~{0}"
        case ["min" | "max" as name]:
            return kind, [kind] * 2, f"{{0}} {'<' if name == 'min' else '>'} {{1}} ? {{0}} : {{1}}"
        case ["shl"]:
            return kind, [kind, "u32"], f"{{1}} < {width} ? {{0}} << {{1}} : 0"
        case ["shr"]:
            return kind, [kind, "u32"], f"{{1}} < {width} ? {{0}} >> {{1}} : {'-({0} < 0)' if is_signed else 0}"
        case ["setp", relation] if relation in RELATIONS:
            return "pred", [kind] * 2, f"{{0}} {RELATIONS[relation]} {{1}}"
        case ["cvt", to] if to in INTEGERS:
            return to, [kind], "{0}"
        case ["cvt", "rn", to] if to in FLOATS:
            return to, [kind], "{0}"
    return None


def formula(opcode: list[str]) -> Formula | None:
    match opcode:
        case ["mov", kind] if kind in NUMBERS or kind == "pred":
            return bits_of(kind), [bits_of(kind)], "{0}"
        case ["cvta", "global" | "local", "u64"] | ["cvta", "to", "global" | "local", "u64"]:
            return "u64", ["u64"], "{0}"
        case ["selp", kind] if kind in NUMBERS:
            return bits_of(kind), [bits_of(kind), bits_of(kind), "pred"], "{2} ? {0} : {1}"
        case ["and" | "or" | "xor" as name, "pred"]:
            return "pred", ["pred"] * 2, f"{{0}} {OPERATORS[name]} {{1}}"
        case ["not", "pred"]:
            return "pred", ["pred"], "!{0}"
        case [*operation, kind] if kind in FLOATS:
            return float_formula(operation, kind)
        case [*operation, kind] if kind in INTEGERS:
            return integer_formula(operation, kind)
    return None


def instruction(text: str) -> str:
    if call := re.fullmatch(r"call(?:\.uni)? (?:\((\w+)\), )?([\w$]+), \(([\w, ]*)\)", text):
        arguments = re.findall(r"\w+", f"{call[1] or ''} {call[3]}")
        return f"{c_name(call[2])}({', '.join(map(c_name, arguments))});"
    name, _, rest = text.partition(" ")
    operands = re.findall(r"\{[^}]*\}|[^, ]+", rest)
    # Neither the size of a vector nor the cache of a load changes what is done to each element.
    opcode = re.sub(r"^(ld|st)\.(?:param|local|const|global)(?:\.nc)?(?:\.v[24])?\.", r"\1.", name).split(".")
    match opcode, operands:
        case ["ret"], []:
            return "return;"
        case ["bra"] | ["bra", "uni"], [label]:
            return f"goto {c_name(label)};"
        case ["ld", kind], [to, address] if kind in NUMBERS:
            kind = bits_of(kind)
            return " ".join(write(x, kind, memory(address, kind, k)) for k, x in enumerate(elements(to)))
        case ["st", kind], [address, source] if kind in NUMBERS:
            kind = bits_of(kind)
            return " ".join(f"{memory(address, kind, k)} = {read(x, kind)};" for k, x in enumerate(elements(source)))
        case _, [to, *sources] if "{" not in rest and (found := formula(opcode)) and len(found[1]) == len(sources):
            result, kinds, expression = found
            return write(to, result, expression.format(*map(read, sources, kinds)))
    raise UnknownPtxError(text)
