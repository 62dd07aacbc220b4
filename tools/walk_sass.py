"""Count the instructions that one thread of an sm_90 kernel issues, by following its SASS.

It computes the integers that come from the kernel's argument and the thread's place, so loops run as often as on a GPU.
What comes from the tensors is unknown. A branch on that takes the shorter way to the end, which skips the rare paths.
"""

import heapq
import operator
import re
import struct
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

WORD = 2**32
ARGUMENT_AT = 0x210  # in the constant bank
BANK_AT = 0x7F00 << 32  # any address serves for the bank as ordinary loads see it
COMPARISONS = {name.upper(): getattr(operator, name) for name in ["eq", "ne", "lt", "le", "gt", "ge"]}


class UnknownError(Exception):
    """An operand depends on the data."""


@dataclass
class Instruction:
    guard: str
    name: str
    modifiers: list[str]
    operands: list[str]

    @staticmethod
    def parse(text: str) -> "Instruction":
        guard, opcode, rest = re.findall(r"^(?:@(\S+) )?(\S+) ?(.*)$", text.replace(".reuse", ""))[0]
        name, *modifiers = opcode.split(".")
        return Instruction(guard or "PT", name.removeprefix("U"), modifiers, rest.split(", ") if rest else [])

    @property
    def target(self) -> int:
        return int(self.operands[-1], 16) // 16

    @property
    def is_conditional(self) -> bool:
        return self.guard != "PT" or (self.name == "BRA" and len(self.operands) > 1)


def signed(x: int) -> int:
    return (x + WORD // 2) % WORD - WORD // 2


def is_predicate(operand: str) -> bool:
    return re.fullmatch(r"!?U?P[0-6T]", operand) is not None


def following(register: str, step: int = 1) -> str:
    return re.sub(r"(?<=R)\d+", lambda number: str(int(number[0]) + step), register)


def look_up(table: int, a: int, b: int, c: int) -> int:
    terms = [(a if k & 4 else ~a) & (b if k & 2 else ~b) & (c if k & 1 else ~c) for k in range(8) if table >> k & 1]
    return reduce(operator.or_, terms, 0)


def distances_to_the_end(code: list[Instruction]) -> dict[int, int]:
    """A call counts as long, since the rare paths are calls."""
    sources = defaultdict(list)
    for place, step in enumerate(code):
        if step.name == "BRA":
            sources[step.target].append(place)
        if step.name not in ("BRA", "EXIT", "RET") or step.is_conditional:
            sources[place + 1].append(place)
    distances: dict[int, int] = {}
    pending = [(0, place) for place, step in enumerate(code) if step.name in ("EXIT", "RET")]
    while pending:
        distance, place = heapq.heappop(pending)
        if distances.setdefault(place, distance) == distance:
            for source in sources.pop(place, []):
                heapq.heappush(pending, (distance + (1000 if code[source].name == "CALL" else 1), source))
    return distances


class Thread:
    """Registers, and a method for each instruction on integers. A method returns its results, or raises."""

    def __init__(self, argument: bytes, blocks: int, threads: int, index: int) -> None:
        self.bank = bytearray(ARGUMENT_AT) + argument + bytes(8)
        struct.pack_into("<6IQ", self.bank, 0, threads, 1, 1, blocks, 1, 1, 0)
        struct.pack_into("<Q", self.bank, 0x198, BANK_AT + ARGUMENT_AT)
        self.known: dict[str, int] = {"SR_TID.X": index, "SR_CTAID.X": 0, "SR_CgaCtaId": 0}

    def get(self, operand: str) -> int:
        if operand[0] in "-~!":
            value = self.get(operand[1:])
            return {"-": WORD - value, "~": WORD - 1 - value, "!": 1 - value}[operand[0]]
        if operand.startswith("c[0x0]"):
            return self.load(self.address(operand[6:]), 4)
        if operand.startswith("0x"):
            return int(operand, 16)
        if operand in ("RZ", "URZ", "SRZ", "PT", "UPT"):
            return int(operand.endswith("PT"))
        if operand not in self.known:
            raise UnknownError
        return self.known[operand]

    def pair(self, operand: str) -> int:
        return self.get(operand) + (self.get(following(operand)) * WORD if "R" in operand else 0)

    def address(self, operand: str) -> int:
        terms = operand[operand.rindex("[") + 1 : -1].split("+")
        return sum(self.pair(x[:-3]) if x.endswith(".64") else signed(self.get(x)) for x in terms)

    def load(self, place: int, size: int) -> int:
        if not 0 <= place < len(self.bank):
            raise UnknownError
        return int.from_bytes(self.bank[place : place + size], "little")

    def run(self, step: Instruction) -> None:
        """Sets what the instruction writes, or forgets it."""
        compute: Callable[..., dict[str, int]] | None = getattr(self, step.name.lower(), None)
        try:
            if not self.get(step.guard):
                return
            if not compute:
                raise UnknownError
            results = compute(step.modifiers, *step.operands)
        except UnknownError:
            results = {}
        for place in self.written(step):
            self.known.pop(place, None)
        self.known.update({place: value % WORD for place, value in results.items()})

    def written(self, step: Instruction) -> list[str]:
        if step.name == "STL":
            return [f"stack {self.address(step.operands[0]) + 4 * k}" for k in range(self.words(step.modifiers))]
        if not step.operands or step.name in ("STS", "STG", "ST", "WARPSYNC", "BSSY", "BSYNC", "BREAK", "BAR"):
            return []
        first, *rest = step.operands
        is_pair = (
            step.name in ("CS2R", "DADD", "DMUL", "DFMA") or "WIDE" in step.modifiers or step.modifiers[:1] == ["F64"]
        )
        flags = [x for x in rest[: 0 if step.name == "VOTE" and is_predicate(first) else 1] if is_predicate(x)]
        if step.name == "SHFL" or (step.name == "LOP3" and is_predicate(first)):
            flags = rest[:1]
        return [following(first, k) for k in range(2 if is_pair else self.words(step.modifiers))] + flags

    @staticmethod
    def words(modifiers: list[str]) -> int:
        return 4 if "128" in modifiers else 2 if "64" in modifiers else 1

    def loaded(self, modifiers: list[str], to: str, place: int) -> dict[str, int]:
        size = 1 if "U8" in modifiers else 2 if "U16" in modifiers else 4
        return {following(to, k): self.load(place + 4 * k, size) for k in range(self.words(modifiers))}

    def ldc(self, modifiers: list[str], to: str, source: str) -> dict[str, int]:
        return self.loaded(modifiers, to, self.address(source)) if source.startswith("c[0x0]") else {}

    def ld(self, modifiers: list[str], to: str, source: str) -> dict[str, int]:
        return self.loaded(modifiers, to, self.address(source) - BANK_AT)

    def ldl(self, modifiers: list[str], to: str, source: str) -> dict[str, int]:
        places = {following(to, k): f"stack {self.address(source) + 4 * k}" for k in range(self.words(modifiers))}
        return {register: self.known[place] for register, place in places.items() if place in self.known}

    def stl(self, modifiers: list[str], to: str, source: str) -> dict[str, int]:
        places = {f"stack {self.address(to) + 4 * k}": following(source, k) for k in range(self.words(modifiers))}
        return {place: self.get(x) for place, x in places.items() if x in self.known or x == "RZ"}

    def mov(self, _: list[str], to: str, source: str, *mask: str) -> dict[str, int]:
        if mask:
            raise UnknownError
        return {to: self.get(source)}

    s2r = s2ur = r2ur = vote = mov

    def cs2r(self, _: list[str], to: str, source: str) -> dict[str, int]:
        return {to: self.get(source), following(to): 0}

    def sel(self, _: list[str], to: str, a: str, b: str, condition: str) -> dict[str, int]:
        return {to: self.get(a if self.get(condition) else b)}

    def with_carry(self, to: str, operands: tuple[str, ...], add: Callable[..., int]) -> dict[str, int]:
        """Predicates before the operands get the carries, and those after them are added."""
        count = next(k for k, x in enumerate(operands) if not is_predicate(x))
        total = add(*(x for x in operands if not is_predicate(x)))
        total += sum(self.get(x) for x in operands[count:] if is_predicate(x))
        return {to: total, **{x: int(total // WORD > k) for k, x in enumerate(operands[:count])}}

    def iadd3(self, _: list[str], to: str, *operands: str) -> dict[str, int]:
        return self.with_carry(to, operands, lambda *terms: sum(map(self.get, terms)))

    viadd = iadd3

    def lea(self, modifiers: list[str], to: str, *operands: str) -> dict[str, int]:
        def add(a: str, b: str, *rest: str) -> int:
            low = signed(self.get(a)) if "SX32" in modifiers else self.get(a) % WORD
            shifted = (low + (self.get(rest[0]) * WORD if len(rest) > 1 else 0)) << self.get(rest[-1])
            return (shifted // WORD if "HI" in modifiers else shifted) % WORD + self.get(b)

        return self.with_carry(to, operands, add)

    def imad(self, modifiers: list[str], to: str, *operands: str) -> dict[str, int]:
        a, b, c = (x for x in operands if not is_predicate(x))
        factor = (lambda x: x % WORD) if "U32" in modifiers else signed
        product = factor(self.get(a)) * factor(self.get(b))
        if "WIDE" not in modifiers and "HI" not in modifiers:
            return self.with_carry(to, operands, lambda *_: product % WORD + self.get(c))
        high, low = divmod(product + self.pair(c), WORD)
        return {to: high} if "HI" in modifiers else {to: low, following(to): high}

    def shf(self, modifiers: list[str], to: str, low: str, count: str, high: str) -> dict[str, int]:
        both = self.get(low) + WORD * (signed(self.get(high)) if {"S32", "S64"} & {*modifiers} else self.get(high))
        bits = self.get(count) % 32 if "W" in modifiers else min(self.get(count), 63 if "64" in modifiers[1] else 32)
        shifted = both << bits if "L" in modifiers else both >> bits
        return {to: shifted // WORD if "HI" in modifiers else shifted}

    def lop3(self, _: list[str], *operands: str) -> dict[str, int]:
        *flags, to, a, b, c, table, _last = operands
        result = look_up(self.get(table), self.get(a), self.get(b), self.get(c)) % WORD
        return {to: result, **{flag: int(result != 0) for flag in flags}}

    def plop3(self, _: list[str], to: str, _second: str, *operands: str) -> dict[str, int]:
        choices = [[self.get(x)] if x.strip("!") in (*self.known, "PT", "UPT") else [0, 1] for x in operands[:3]]
        results = {
            look_up(self.get(operands[3]), a, b, c) & 1 for a in choices[0] for b in choices[1] for c in choices[2]
        }
        return {to: results.pop()} if len(results) == 1 else {}

    def isetp(self, modifiers: list[str], to: str, _second: str, *operands: str) -> dict[str, int]:
        a, b = (self.get(x) % WORD if "U32" in modifiers else signed(self.get(x)) for x in operands[:2])
        holds = self.get(operands[3]) if "EX" in modifiers and a == b else COMPARISONS[modifiers[0]](a, b)
        return {to: int(holds or self.get(operands[2]) if "OR" in modifiers else holds and self.get(operands[2]))}

    def fsetp(self, modifiers: list[str], to: str, _second: str, a: str, b: str, condition: str) -> dict[str, int]:
        holds = (
            COMPARISONS[modifiers[0][:2]](float_of(self.get(a)), float_of(self.get(b)))
            if modifiers[0] in ("EQ", "NEU")
            else self.get("?")
        )
        return {to: int(holds or self.get(condition) if "OR" in modifiers else holds and self.get(condition))}

    def hfma2(self, _: list[str], to: str, *operands: str) -> dict[str, int]:
        """0 * 0 + two halves is another way to set a register."""
        return (
            {to: int.from_bytes(struct.pack(">2e", *map(float, operands[2:])), "big")}
            if operands[:2] == ("-RZ", "RZ")
            else {}
        )

    def vimnmx(self, modifiers: list[str], to: str, a: str, b: str, takes_least: str) -> dict[str, int]:
        return {to: (min if self.get(takes_least) else max)(self.get(a), self.get(b), key=int if modifiers else signed)}

    def prmt(self, _: list[str], to: str, low: str, choices: str, high: str) -> dict[str, int]:
        both, chosen = struct.pack("<II", self.get(low), self.get(high)), [self.get(choices) >> 4 * k for k in range(4)]
        return {to: int.from_bytes([both[x & 7] // 128 * 255 if x & 8 else both[x & 7] for x in chosen], "little")}

    def bar(self, modifiers: list[str], *operands: str) -> dict[str, int]:
        self.known.pop("barrier", None)
        return {"barrier": self.get(operands[-1])} if "RED" in modifiers else {}

    def b2r(self, _: list[str], _register: str, to: str) -> dict[str, int]:
        return {to: self.get("barrier")}

    # A division of integers starts from a float's reciprocal.
    def i2f(self, modifiers: list[str], to: str, source: str) -> dict[str, int]:
        return {to: bits_of(self.pair(source) if "U64" in modifiers else self.get(source))} if "RP" in modifiers else {}

    def mufu(self, modifiers: list[str], to: str, source: str) -> dict[str, int]:
        return {to: bits_of(1 / float_of(self.get(source)))} if modifiers == ["RCP"] and self.get(source) else {}

    def f2i(self, modifiers: list[str], to: str, source: str) -> dict[str, int]:
        return {to: int(float_of(self.get(source)))} if "FTZ" in modifiers else {}


def bits_of(x: float) -> int:
    return int.from_bytes(struct.pack("<f", x), "little")


def float_of(bits: int) -> float:
    return float(struct.unpack("<f", bits.to_bytes(4, "little"))[0])


def count_instructions(sass: list[str], argument: bytes, blocks: int, threads: int, index: int) -> int:
    """Of the thread with that index in the first block."""
    code = [Instruction.parse(text) for text in sass]
    distances, thread = distances_to_the_end(code), Thread(argument, blocks, threads, index)
    place, returns = 0, []
    for count in range(1, 10**6):
        step, place = code[place], place + 1
        if step.name not in ("BRA", "CALL", "RET", "EXIT"):
            thread.run(step)
            continue
        try:
            conditions = [step.guard, *filter(is_predicate, step.operands)]
            is_taken = "DIV" not in step.modifiers and all(map(thread.get, conditions))  # a warp stays together
        except UnknownError:
            is_taken = step.name in ("RET", "EXIT") or (
                step.name == "BRA" and distances.get(step.target, 10**9) <= distances.get(place, 10**9)
            )
        if not is_taken:
            continue
        if step.name == "EXIT":
            return count
        if step.name == "CALL":
            returns.append(place)
        place = returns.pop() if step.name == "RET" else step.target
    raise RuntimeError("the thread does not end")
