from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

from torch import Tensor

_Result = TypeVar("_Result")

class Description:
    name: str
    overload: str
    kind: str
    operand_shapes: list[str]
    output_shapes: list[str]
    is_linear_in_first: bool

class Rule:
    name: str
    family: str
    index: int
    operand_count: int
    output_of: str | None
    has_wide_parameter: bool
    is_light: bool
    stands_alone: bool
    aliases: list[str]
    parameters: list[tuple[float, list[str]]]
    ops: list[tuple[str, str]]

class GraphNode:
    rule: str | None
    grad_mask: int
    arguments: list[int]
    constant: float | None

class GraphOutput:
    node: int
    summed: list[int]
    dropped: list[int]
    is_float: bool

class Graph:
    is_number: list[bool]
    nodes: list[GraphNode]
    outputs: list[GraphOutput]
    needs_double: bool

class RoutedOp:
    name: str
    spellings: str
    is_pointwise: bool
    is_only_on_request: bool

class GpuClass:
    name: str
    ops: str
    is_routed: bool
    speedup: float
    has_better_gradient: bool

class Tally:
    def counts(self) -> list[list[int]]: ...

class ObservedFormula:
    formula: str
    cure: str
    was_rewritten: bool
    may_spoil_gradient: bool
    nodes: list[int]
    def select(self) -> None: ...

class FusedOperand:
    shape: list[int]
    type: str
    is_differentiated: bool
    number: float | None

class FusedRun:
    graph: str
    op: str
    reason: str
    inputs: list[FusedOperand]
    outputs: list[FusedOperand]

class Settlement:
    cause: str
    runs: list[FusedRun]
    has_fallen_back: bool

LONGEST_COMPILED_NORM: int

def routed_ops() -> list[RoutedOp]: ...
def gpu_classes() -> list[GpuClass]: ...
def take_gpu_class() -> GpuClass | None: ...
def is_routed_on_device(is_cuda: bool, op: str, elements: int) -> bool: ...
def override_gpu_classes(routes_all: bool = False, holds_for_all_devices: bool = False) -> None: ...
def start_routing(
    find_settings: Callable[..., object], accepts: Callable[..., bool], note_rewrite: Callable[..., None]
) -> tuple[list[str], list[str]]: ...
def awaits_pass() -> bool: ...
def begin_pass(outputs: list[tuple[Tensor, Tensor | None]], creates_graph: bool, has_inner_inputs: bool) -> None: ...
def end_pass(creates_graph: bool) -> None: ...
def release_records() -> None: ...
def glance_at_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any], overwrites: bool, may_replay: bool, least: float, most: float
) -> tuple[bool, Any, Any] | None: ...
def are_finite(results: object) -> bool: ...
def has_lost_memory(x: object) -> bool: ...
def calling_frames(
    rank_of: Callable[[str], int], wanted: int
) -> tuple[tuple[CodeType, int], tuple[CodeType, int] | None]: ...
def line_at(code: CodeType, offset: int) -> int: ...
def start_sentries(
    of_hidden_call: Callable[..., object],
    count: Callable[..., int],
    judge: Callable[..., None],
    record: str,
    culprits: str,
) -> None: ...
def post_sentries(
    record: object, results: object, inner: object, first: int, concerns: int, formula: object
) -> bool: ...
def doubtful_gradients(losses: object) -> list[Any]: ...
def take_running_record() -> Any: ...
def begin_observing() -> None: ...
def end_observing() -> ObservedFormula | None: ...
def is_compiling() -> bool: ...
def settings_changed(is_idle: bool, known: str | None, tally: Tally | None) -> None: ...
def count_python_call(op: int, is_routed: bool) -> None: ...
def count_recomputation(change: int) -> None: ...
def settings_in_force() -> str: ...
def kernel_ops() -> list[Description]: ...
def rules() -> list[Rule]: ...
def describe_graph(text: str) -> Graph: ...
def describe_call(full_name: str, constants: list[float | None]) -> Graph: ...
def describe_gradients(text: str, outputs: list[int], inputs: list[int]) -> Graph: ...
def call_fused(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
def explain_fused(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], listener: Callable[[Settlement], None]
) -> Any: ...
def call_traced(function: Callable[..., _Result], args: tuple[Any, ...]) -> _Result: ...
def is_tracing() -> bool: ...
def is_fusing() -> bool: ...
def call_unfused(cause: str, function: Callable[[], Any]) -> Any: ...
def instruction_set() -> str: ...
def instruction_sets() -> list[str]: ...
def use_instruction_set(name: str) -> None: ...
