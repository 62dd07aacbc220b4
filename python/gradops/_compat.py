"""The private parts of torch that gradops uses from Python. None is needed to import gradops."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

_C: Any = torch._C  # its stubs lack much of this
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Result = TypeVar("_Result")


def _explained(function: _Function) -> _Function:
    @wraps(function)
    def call(*args: Any) -> Any:
        try:
            return function(*args)
        except (AttributeError, ImportError) as error:
            raise NotImplementedError(f"gradops needs a part that torch {torch.__version__} lacks: {error}") from error

    return cast(_Function, call)


# torch.func


@_explained
def vmap_level() -> int:
    return int(_C._functorch.current_level())


@_explained
def without_transforms(x: Tensor) -> Tensor:
    while _C._functorch.is_functorch_wrapped_tensor(x):
        x = _C._functorch.get_unwrapped(x)
    return x


@_explained
def layers_of(x: Tensor) -> list[Tensor]:
    """x, and the tensors within each of its wrappers."""
    return [x, *(layers_of(_C._functorch.get_unwrapped(x)) if _C._functorch.is_functorch_wrapped_tensor(x) else [])]


@_explained
def bare(x: Tensor) -> Tensor:
    """The tensor within the wrappers of torch.func.grad."""
    while _C._functorch.is_gradtrackingtensor(x):
        x = _C._functorch.get_unwrapped(x)
    return x


@_explained
def is_batched_or_functional(x: Tensor) -> bool:
    return bool(_C._functorch.is_functorch_wrapped_tensor(bare(x)) or _C._functorch.is_legacy_batchedtensor(x))


@_explained
def forward_mode_depth() -> int:
    return torch._functorch.eager_transforms.JVP_NESTING


# Autograd


@_explained
def next_node_number() -> int:
    """Autograd numbers the nodes of each thread as it makes them."""
    return int(_C._autograd._get_sequence_nr())


@_explained
def number_of_node(node: Any) -> int:
    return int(node._sequence_nr())


@_explained
def function_of_node(node: Any) -> Any:
    """The class of a custom Function."""
    return node._forward_cls


@_explained
def has_unpack_hook(node: Any) -> bool:
    """On a tensor that the node has saved. It sees none in a node of ours."""
    slots = [getattr(node, name) for name in vars(type(node)) if name.startswith("_raw_saved_")]
    return any(x.unpack_hook for slot in slots for x in (slot if isinstance(slot, tuple) else [slot]))


@_explained
def version_of(x: Tensor) -> int:
    return int(x._version)


@_explained
def is_traced(x: Tensor) -> bool:
    """Whether it stands in for a tensor within a compiler."""
    return bool(torch._subclasses.fake_tensor.is_fake(x))


@_explained
def wrap_backward_passes(around: Callable[..., Any]) -> None:
    """`around` gets the function that starts a backward pass, and its arguments. No op tells of that start."""
    torch.autograd._engine_run_backward = partial(around, torch.autograd._engine_run_backward)  # type: ignore[attr-defined]


@_explained
def has_storage(x: object) -> bool:
    return isinstance(x, Tensor) and bool(_C._has_storage(x))


def may_have_tangents() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


# DTensor


def _sharding_propagator() -> Any:
    from torch.distributed.tensor import DTensor

    return DTensor._op_dispatcher.sharding_propagator


@_explained
def strided_shards_like(placements: Iterable[Any]) -> list[Callable[[int], Any]]:
    """For each kind of strided shard among these, the maker of one along any dimension."""
    from torch.distributed.tensor.placement_types import _StridedShard

    factors = {placement.split_factor for placement in placements if isinstance(placement, _StridedShard)}
    return [partial(_StridedShard, split_factor=factor) for factor in sorted(factors)]


@_explained
def key_sharding_on_arguments_from(op: Any, first: int) -> None:
    """DTensor caches its choice of placements, and would leave these arguments out of the key."""
    from torch.distributed.tensor._op_schema import RuntimeSchemaInfo

    _sharding_propagator().op_to_schema_info[op] = RuntimeSchemaInfo(static_argnum=first)


@_explained
def register_sharding_of_lists(op: Any, layouts: Callable[..., list[tuple[list[Any], list[Any]]]]) -> None:
    """register_sharding, for an op that takes a list of tensors, numbers and a text, and returns a list."""
    from torch.distributed.tensor._op_schema import RuntimeSchemaInfo
    from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

    def strategy(schema: Any) -> Any:
        found = layouts([x.strategies[0].output_spec for x in schema.args_strategy], schema.args_schema[2])
        mesh, count = schema.get_mesh_from_args(), len(found[0][0])
        expanded = expand_to_full_mesh_op_strategy(mesh, schema, [y + x for y, x in found], input_index=count)
        for choice in expanded.strategies if count == 1 else []:
            choice.output_specs = (choice.output_spec,)
        return expanded

    _sharding_propagator().register_op_strategy(op, strategy, RuntimeSchemaInfo(static_argnum=2, needs_pytree=True))


@_explained
def find_mesh_in_any_argument(op: Any) -> None:
    """torch 2.11 looks for the mesh in the first argument alone, which may be a number."""
    strategies = _sharding_propagator().op_strategy_funcs
    strategy = strategies[op]

    def with_mesh(schema: Any) -> Any:
        schema = copy.copy(schema)
        schema.get_mesh_from_args = lambda: next(x.mesh for x in schema.args_schema if hasattr(x, "mesh"))
        return strategy(schema)

    strategies[op] = with_mesh


@_explained
def local_tensor_of(x: Any) -> Tensor:
    local: Tensor = x._local_tensor
    return local


# Function modes, decorators and checkpoints


@contextmanager
def function_mode_stack() -> Iterator[list[Any]]:
    """This thread's torch function modes, the lowest first, as a list to edit."""
    stack = [torch.overrides._pop_mode() for _ in torch.overrides._get_current_function_mode_stack()][::-1]
    try:
        yield stack
    finally:
        for mode in stack:
            torch.overrides._push_mode(mode)


@_explained
def without_torch_functions() -> AbstractContextManager[None]:
    guard: AbstractContextManager[None] = _C.DisableTorchFunction()
    return guard


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides ops from autograd, torch.func and all modes, such as that of selective checkpointing."""
    clear_transforms = torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack
    no_transforms = clear_transforms() if _C._are_functorch_transforms_active() else nullcontext()
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch(), torch.no_grad(), no_transforms:
        yield


@_explained
def within_context(make_context: Callable[[], Any], function: Callable[..., Any]) -> Any:
    """A wrapper that runs each call, or each step of a generator, within a new context manager."""
    return torch.utils._contextlib.context_decorator(make_context, function)


@_explained
def recomputed_functions() -> list[tuple[type, str]]:
    """Where the reentrant checkpoint keeps the function to run again, and where the other kind does."""
    from torch.utils import checkpoint

    reentrant = checkpoint.CheckpointFunction._backward_cls  # type: ignore[attr-defined]
    return [(reentrant, "run_function"), (checkpoint._CheckpointFrame, "recompute_fn")]


# ONNX

# The module and the name of the function that does the work of each exporter: today's, and the one on TorchScript.
ONNX_EXPORTERS = [
    ("torch.onnx._internal.exporter._core", "export"),
    ("torch.onnx._internal.torchscript_exporter.utils", "_export"),
]


# The dispatcher and the compilers


@_explained
def forget_cached_dispatch(full_names: Iterable[str]) -> None:
    """Python's copy of the dispatcher remembers which kernel serves each key."""
    for full_name in full_names:
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        if name in vars(torch.ops.aten):
            getattr(getattr(torch.ops.aten, name), overload or "default")._dispatch_cache.clear()


@_explained
def call_with_dispatch_key(op: Any, key: str, args: Any, kwargs: Any) -> Any:
    return op._op_dk(_C._parse_dispatch_key(key), *args, **kwargs)


@_explained
def intercept_export(is_wanted: Callable[[Any], object], replace: Callable[[Any, Any, Any], Any]) -> None:
    """Before export records a wanted op, `replace` may run others in its place. It returns their result, or None."""
    from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode

    record = ProxyTorchDispatchMode.__torch_dispatch__

    def dispatch(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if mode.pre_dispatch and is_wanted(op):
            with mode:
                result = replace(op, args, kwargs or {})
            if result is not None:
                return result
        return record(mode, op, types, args, kwargs)

    ProxyTorchDispatchMode.__torch_dispatch__ = never_compiled_alone(dispatch)  # type: ignore[method-assign, assignment]


@_explained
def let_higher_order_ops_skip(key_name: str) -> None:
    """These are dispatched in Python, and raise at a key that they do not know."""
    key = _C._parse_dispatch_key(key_name)
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for op in torch._ops._higher_order_ops.values():
        op.fallthrough(key)


@_explained
def register_backend(name: str, backend: Callable[..., Any]) -> None:
    """Unless an entry point already gives that name."""
    from importlib.metadata import entry_points

    if not entry_points(group="torch_dynamo_backends", name=name):
        torch._dynamo.register_backend(backend, name=name)


def never_compiled_alone(function: _Function) -> _Function:
    """After a graph break, Dynamo would compile this function by itself. It may still inline it into a model."""
    with suppress(AttributeError):  # this runs at import
        frames = _C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def constant_when_compiled(function: _Function) -> _Function:
    """torch.compiler.assume_constant_result, which would import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return never_compiled_alone(function)


def wrapped_after_dynamo(wrapper: Callable[[Callable[..., Any]], Any], body: Callable[[], _Result]) -> _Result:
    """While Dynamo traces: makes a graph of `body`, which will run as `wrapper(graph)(*tensors)`."""
    from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper

    return cast(_Result, dynamo_bypassing_wrapper(wrapper, body))


@_explained
def dispatch_mode_class() -> type:
    from torch.utils._python_dispatch import TorchDispatchMode

    # Otherwise its first call would import the compiler.
    return type("DispatchMode", (TorchDispatchMode,), {"_should_skip_dynamo": classmethod(lambda _: False)})


@_explained
def arguments_of(op: Any) -> list[tuple[str, bool]]:
    """The name of each, and whether the op writes to it."""
    return [(x.name, x.alias_info is not None and x.alias_info.is_write) for x in op._schema.arguments]


def base_of(x: Tensor) -> Tensor | None:
    return x._base


def running_node() -> Any:
    return _C._current_autograd_node()


@_explained
def has_dispatch_mode() -> bool:
    return bool(_C._len_torch_dispatch_stack())


@_explained
def is_inferring_a_node() -> bool:
    """Whether Dynamo is running a node of its graph on fake tensors."""
    return torch._dynamo.utils.get_current_node() is not None


@_explained
def lines_being_compiled() -> list[tuple[str, int]] | None:
    """Those that Dynamo is tracing, from the innermost. Empty within a backend, and None outside torch.compile."""
    context = torch._guards.TracingContext.try_get()
    if context is None:
        return None
    frames = context.extract_stack() if is_inferring_a_node() else []
    return [(frame.filename, frame.lineno or 0) for frame in reversed(frames)]


def _add_guard(root: Any, holds: Callable[[object], bool], text: str) -> None:
    root.add_lambda_guard(holds, [text], None)


@_explained
def wrap_backend_calls(around: Callable[[Callable[..., None], Callable[[], Any]], Any]) -> None:
    """`around` gets a function that guards the graph on a condition with a text, and one that compiles the graph."""
    from torch._dynamo.output_graph import OutputGraph
    from torch._dynamo.source import GlobalStateSource

    call_backend = OutputGraph.call_user_compiler

    def call(graph: Any, *args: Any, **kwargs: Any) -> Any:
        def add_guard(holds: Callable[[object], bool], text: str) -> None:
            graph.guards.add(GlobalStateSource().make_guard(partial(_build_guard, holds=holds, text=text)))

        return around(add_guard, lambda: call_backend(graph, *args, **kwargs))

    OutputGraph.call_user_compiler = call  # type: ignore[method-assign, assignment]


def _build_guard(builder: Any, guard: Any, holds: Callable[[object], bool], text: str) -> None:
    _add_guard(builder.guard_manager.root, holds, text)


@_explained
def guard_compiled_code(holds: Callable[[object], bool], text: str) -> None:
    """Adds a guard to all that has been compiled so far."""
    for reference in torch._dynamo.convert_frame.input_codes.seen:
        code = reference()
        for entry in _C._dynamo.eval_frame._debug_get_cache_entry_list(code) if code else []:
            if hasattr(entry.guard_manager, "root"):  # else the entry is no longer valid
                _add_guard(entry.guard_manager.root, holds, text)
