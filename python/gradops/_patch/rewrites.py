"""The list of the formulas that a patch has rescued."""

import sys
from typing import NamedTuple

from gradops import _compat
from gradops._scopes.sites import call_site, is_in_torch

Counts = dict[tuple[str, str, str, int], int]


class Rewrite(NamedTuple):
    formula: str
    cure: str
    file: str
    line: int
    count: int  # type: ignore[assignment]

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.formula} -> {self.cure} (calls: {self.count})"


def count(counts: Counts | None, formula: str, cure: str, may_be_traced: bool) -> None:
    """Compiled code counts once, as Dynamo traces it."""
    lines = _compat.lines_being_compiled() if may_be_traced and "torch._dynamo" in sys.modules else None
    if counts is None or lines == []:
        return
    site = call_site() if lines is None else next((line for line in lines if not is_in_torch(line[0])), lines[0])
    key = (formula, cure, *site)
    counts[key] = counts.get(key, 0) + 1


def listed(counts: Counts) -> list[Rewrite]:
    return [Rewrite(*key, count) for key, count in list(counts.items())]
