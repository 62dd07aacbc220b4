"""Compares the gradient with differences of the loss, node by node.

Two more runs move all tensors a little, forwards and backwards, and so show how every result changes. A change times
its gradient is a *flux*. A node with a right backward passes on the flux that it gets. What it loses is its *defect*,
and the defects add up to the error of the gradient along the move.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradops._audit.report import Problem
from gradops._verify.graph import Edge, Gradients, Graph, Place, place_of
from gradops._verify.runs import Result, Run

_ROUNDING = 16 * torch.finfo(torch.float64).eps  # of one op
_ON_PURPOSE = ("graph", "embedding", "embedding_bag", "BackwardHookFunction")  # slope=, padding_idx and a module's hook
_GUARDS = ("where", "masked_fill", "masked_scatter", "index_put", "nan_to_num")
# Their gradients move a draw, which the runs hold still.
_IMPLICIT = ("standard_gamma", "sample_dirichlet", "gamma_path", "log_gamma_path", "beta_path", "rows_dirichlet_path")


@dataclass
class Account:
    """The fluxes of some nodes. The odd part of a change is its slope, and the even part shows a kink."""

    got: float = 0
    sent: float = 0
    even: float = 0  # the defect of the even parts
    doubt: float = 0  # what a kink could add to the defect
    noise: float = 0
    nodes: list[Any] = field(default_factory=list)

    @property
    def defect(self) -> float:
        return self.got - self.sent

    def add(self, other: "Account") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


def _real(x: Tensor) -> Tensor:
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).reshape(-1).double()


class Differences:
    """`least` is the least defect that counts."""

    def __init__(self, graph: Graph, ahead: Run, behind: Run, moves: dict[Tensor, Tensor], least: float) -> None:
        self.graph, self.ahead, self.behind, self.moves, self.least = graph, ahead, behind, moves, least
        self.accounts: dict[Any, Account] = {}
        self.hooked: defaultdict[Edge, Account] = defaultdict(Account)
        self._changes: dict[Edge, Tensor | None] = {}
        self._merged: dict[Any, Any] = {}
        self.at_kinks = 0.0  # the defects that `faults` has excused

    def _moved_values(self, result: Result) -> list[Tensor]:
        twins = [run.results.get(result.key) for run in (self.ahead, self.behind)]
        return [x.value for x in twins if x and x.value.shape == result.value.shape]

    def _change_at(self, edge: Edge) -> Tensor | None:
        """Its odd part and its even part. None if a run took another path, or did not show that result."""
        if edge not in self._changes:
            result, change = self.graph.results.get(edge), None
            if (move := self.moves.get(getattr(edge[0], "variable", None))) is not None:  # type: ignore[arg-type]
                change = torch.stack([_real(move), torch.zeros_like(_real(move))])
            elif result and len(values := self._moved_values(result)) == 2:
                rise, fall = (_real(x - result.value) for x in values)
                change = torch.stack([rise - fall, rise + fall]).mul_(0.5).nan_to_num_(0, 0, 0)
            self._changes[edge] = change
        return self._changes[edge]

    def _flux(self, edge: Edge, grad: Tensor) -> list[float] | None:
        change = self._change_at(edge)
        if change is None or change.shape[1] != (grad := _real(grad)).numel():
            return None
        return (change @ grad.to(change.device).nan_to_num(0, 0, 0)).tolist()

    def visit(self, node: Any, emitted: Gradients, incoming: Gradients) -> None:
        account = self.accounts[node] = Account(nodes=[node])
        for edge, grad in zip(node.next_functions, emitted, strict=True):
            if grad is None or edge[0] is None:
                continue
            if flux := self._flux(edge, grad):
                account.sent, account.even = account.sent + flux[0], account.even - flux[1]
                self.hooked[edge].got += flux[0]
            elif edge[0].next_functions:
                self._merged[self._group_of(edge[0])] = self._group_of(node)
        known = [(k, g, flux) for k, g in enumerate(incoming) if g is not None and (flux := self._flux((node, k), g))]
        for k, _, flux in known:
            account.got, account.even = account.got + flux[0], account.even + flux[1]
            if (node, k) in self.hooked:
                self.hooked[node, k].sent = flux[0]
        changes = [self._changes.pop((node, k)) for k, _, _ in known]
        if abs(account.defect) <= self.least / 16:
            return
        for change, (_, grad, _) in zip(changes, known, strict=True):
            if change is not None:  # the errors at kinks have random signs, and each is at most its even part
                account.doubt += 5 * float((_real(grad).nan_to_num(0, 0, 0) * change[1]).norm())
        for edge, grad in [*zip(node.next_functions, emitted, strict=True), *(((node, k), g) for k, g, _ in known)]:
            if grad is not None and (result := self.graph.results.get(edge)) and result.value.shape == grad.shape:
                account.noise += _ROUNDING * float((grad * result.value).nan_to_num(0, 0, 0).norm())

    @property
    def is_drowned(self) -> bool:
        """Whether the rounding of float64 would hide an error of a few percent."""
        return any(100 * self.least < abs(x.defect) < x.noise for x in self.accounts.values())

    def _group_of(self, node: Any) -> Any:
        while self._merged.get(node, node) is not node:
            node = self._merged[node]
        return node

    def faults(
        self, gradients: list[Tensor], odd: float, even: float
    ) -> Iterator[tuple[Place | None, Problem, Account]]:
        """`odd` and `even` are those parts of the change of the loss."""
        groups: defaultdict[Any, Account] = defaultdict(Account)
        for node, account in self.accounts.items():
            groups[self._group_of(node)].add(account)
        smooth: defaultdict[tuple[Place | None, Problem], Account] = defaultdict(Account)
        kinks: defaultdict[Hashable, Account] = defaultdict(Account)
        excused = 0.0
        for account in groups.values():
            if max(abs(account.defect), abs(account.even)) <= self.least / 16:
                continue
            place, problem = self._blame(account)
            makers = [self.graph.makers.get(self.graph.origin_of(node)) for node in account.nodes]
            if any(x and x.op in _IMPLICIT for x in makers):
                excused += account.defect
                continue
            if abs(account.defect) <= account.doubt + 2 * abs(account.even):
                for key in (place and place.site, "all"):
                    kinks[key].add(account)
            else:
                smooth[place, problem].add(account)
        for (x, move), grad in zip(self.moves.items(), gradients, strict=True):
            self.hooked[torch.autograd.graph.get_gradient_edge(x).node, 0].sent = float(_real(move) @ _real(grad))
        if root := self.accounts.get(self.graph.loss.grad_fn):
            self.hooked[self.graph.loss.grad_fn, 0] = Account(
                odd, root.got, noise=_ROUNDING * abs(self.graph.loss.item())
            )
        self.at_kinks = kinks["all"].defect
        for edge, account in self.hooked.items():
            if abs(account.defect) > self.least and (edge[0] in self.accounts or not edge[0].next_functions):
                place = self.graph.place_of(edge[0])
                smooth[place and place._replace(op="hook"), Problem.DELIBERATE].add(account)

        def counts(x: Account) -> bool:  # a backward that approximates to three digits is fine, unless those cancel
            return abs(x.defect) > x.noise + max(self.least, min(1e-3 * abs(x.sent), 30 * self.least))

        counting = [(*key, x) for key, x in smooth.items() if counts(x)]
        error = sum(x.defect for x in groups.values()) - excused
        if abs(sum(x.defect for *_, x in counting)) > self.least:  # else they make up for each other
            yield from sorted(counting, key=lambda fault: -abs(fault[2].defect))
        for group, account in sorted(kinks.items(), key=lambda pair: pair[0] == "all"):
            rest = even if group == "all" else account.even
            # An eigenvector may flip its sign between runs. What is left of that is no kink.
            has_jump = any(abs(self.accounts[node].even) > 100 * abs(account.defect) for node in account.nodes)
            is_smooth = len(account.nodes) > 1 and abs(account.defect) > 1000 * abs(rest) and not has_jump
            if is_smooth and min(abs(account.defect), abs(error)) > 10 * self.least + account.noise:
                worst = max(account.nodes, key=lambda node: abs(self.accounts[node].defect))
                yield self.graph.place_of(worst), Problem.KINKS_CANCEL, account
                break

    def _blame(self, account: Account) -> tuple[Place | None, Problem]:
        custom = [node for node in account.nodes if isinstance(self.graph.origin_of(node), BackwardCFunction)]
        node = next((x for x in custom + account.nodes if self.graph.place_of(x)), account.nodes[0])
        place, maker = self.graph.place_of(node), self.graph.makers.get(node)
        is_flat = abs(account.got) <= 1e-6 * abs(account.sent)  # as for rounding with a slope of 1
        if maker and maker.cut and not custom:
            cut = place_of(maker.cut)
            place = cut if maker.cut.made_for is None else cut._replace(op="grad")  # one without create_graph
            return place, Problem.DELIBERATE if is_flat or maker.cut.is_meant else Problem.DETACHED
        if (custom and account.got == 0) or (place and place.op in _ON_PURPOSE):
            return place, Problem.DELIBERATE
        if place and place.op in _GUARDS:
            return place, Problem.GUARDED
        return place, Problem.WRONG_BACKWARD
