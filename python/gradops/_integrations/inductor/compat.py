"""The private parts of Inductor that gradops uses. All are looked up at import, so that a missing one shows early."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch._functorch import partitioners
from torch._inductor import cpp_builder
from torch._inductor.codecache import AotCodeCompiler, CppCodeCache, FxGraphHashDetails
from torch._inductor.codegen.cpp import CppOverrides, CppScheduling, CppVecOverrides, TilingSelect
from torch._inductor.codegen.cpp_utils import _get_dtype_from_loopbodies, _get_loop_body
from torch._inductor.ir import IndexingConstant, Pointwise, StorageBox, TensorBox
from torch._inductor.lowering import (
    add_layout_constraint,
    broadcast_tensors,
    fallback_handler,
    lowerings,
    maybe_copy_cpu_scalar,
    to_dtype,
)
from torch._inductor.ops_handler import OpCounterCSE
from torch._inductor.virtualized import ops


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any], decorate: Callable[[Any], Any] = lambda f: f) -> None:
    """The wrapper gets the function that it replaces as its first argument."""
    stock = getattr(owner, name)

    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    replacement.__name__ = name
    setattr(owner, name, decorate(replacement))


# Hooks


def add_to_cache_keys(key: Callable[[], str]) -> None:
    """The key of AOTAutograd's cache has these details too."""

    def initialise(stock: Any, details: Any, *args: Any, **kwargs: Any) -> None:
        stock(details, *args, **kwargs)
        details.gradops = key()

    _wrap(FxGraphHashDetails, "__init__", initialise)


def spell_assembly_in_cpp(prefix: str, spell: Callable[[str, Sequence[object], bool], str]) -> None:
    """Only Triton has inline assembly, but all of Inductor's analyses know it. So it carries our calls in C++ too."""
    for overrides in [CppVecOverrides, CppOverrides]:

        def generate(stock: Any, *inputs: Any, asm: str, overrides: Any = overrides, **options: Any) -> Any:
            if asm.startswith(prefix):
                return spell(asm, inputs, overrides is CppVecOverrides)
            return stock(overrides(), *inputs, asm=asm, **options)

        _wrap(overrides, "inline_asm_elementwise", generate, staticmethod)


def edit_cpp_kernels(edit: Callable[[str], str]) -> None:
    _wrap(CppScheduling, "define_kernel", lambda stock, self, text, *a, **k: stock(self, edit(text), *a, **k))


def compile_as_cpp_20(marker: str) -> None:
    """For the sources that hold the marker. Inductor does so for all of them after torch 2.11."""
    if cpp_builder._get_cpp_std_cflag() != ["std=c++17"]:
        return
    is_marked = ContextVar("gradops.is_marked", default=False)

    def build(stock: Any, owner: Any, first: Any, *args: Any, **kwargs: Any) -> Any:
        token = is_marked.set(any(isinstance(x, str) and marker in x for x in (first, *args, *kwargs.values())))
        if is_marked.get() and isinstance(first, str):  # its bindings use this macro, but define it only before C++20
            first = f"#define unlikely(x) (x)\n{first}"
        try:
            return stock(owner, first, *args, **kwargs)
        finally:
            is_marked.reset(token)

    _wrap(cpp_builder, "_get_cpp_std_cflag", lambda stock, *a: stock("c++20") if is_marked.get() else stock(*a))
    for owner, name in [(CppCodeCache, "load_async"), (AotCodeCompiler, "compile")]:
        setattr(owner, name, classmethod(partial(build, getattr(owner, name).__func__)))


def store_results(is_ours: Callable[[str], bool], is_costly: Callable[[str], bool]) -> None:
    """On the CPU, Inductor then stores a costly result that is used twice, as it does that of exp, and any of ours that
    is broadcast. It counts on the C++ compiler to hoist that out of a row's loop, but our calls branch."""

    def count(stock: Any, counter: Any, *inputs: Any, asm: str, **options: Any) -> Any:
        if is_ours(asm):
            counter._used_ops.add("exp" if is_costly(asm) else "gradops")
        return stock(counter, *inputs, asm=asm, **options)

    def decide(stock: Any, box: Any, users: int, *args: Any, **kwargs: Any) -> Any:
        # Each element of a broadcast counts as a user. Under eight, storing costs as much as it saves.
        if users >= 8 and isinstance(box.data, Pointwise) and "gradops" in box.data.inner_fn_opcount().used_ops:
            return True
        return stock(box, users, *args, **kwargs)

    _wrap(OpCounterCSE, "inline_asm_elementwise", count)
    _wrap(StorageBox, "should_realize_on_reuse", decide)


@dataclass
class Loop:
    """A C++ loop that Inductor is about to vectorise."""

    lanes: int  # of one register
    length: int | None  # None if it is symbolic
    is_nested: bool
    dtypes: set[torch.dtype]
    operations: set[str]  # a reduction is named by its kind
    assembly: list[str]


def unroll_cpp_loops(registers_for: Callable[[Loop], int]) -> None:
    """Each value of the loop then fills that many registers."""

    def select(stock: Any, owner: Any, functions: Any, sizes: Any) -> Any:
        factors, dims, *_ = chosen = stock(owner, functions, sizes)
        if len(dims) == 1:
            outer, reduced = max(sizes, key=lambda ranges: len(ranges[1]))
            lengths, bodies = [*outer, *reduced], _get_loop_body(functions)
            calls = [x for body in bodies for x in body.root_block.graph.nodes if x.op.startswith("call_")]
            loop = Loop(
                lanes=factors[0],
                length=int(lengths[dims[0]]) if lengths[dims[0]].is_number else None,
                is_nested=len(lengths) > 1,
                dtypes=set(_get_dtype_from_loopbodies(bodies)),
                operations={x.args[3] if x.target == "reduction" else x.target for x in calls},
                assembly=[x.kwargs["asm"] for x in calls if x.target == "inline_asm_elementwise"],
            )
            factors[0] *= registers_for(loop)
        return chosen

    _wrap(TilingSelect, "select_tiling", select)


def allow_recomputation(of_results: Callable[[], Iterable[Any]], of_inputs: Iterable[Any]) -> None:
    """The backward graph may then compute these ops' results, or just their inputs, again where that saves memory."""

    def classify(stock: Any) -> Any:
        kinds, packets = stock(), [op.overloadpacket for op in of_results()]
        kinds.fusible_ops.update([*packets, *(op.overloadpacket for op in of_inputs)])
        kinds.recomputable_ops.update(packets)
        return kinds

    _wrap(partitioners, "get_default_op_list", classify)


def set_lowering(op: Any, lower: Callable[[Sequence[Any]], Any]) -> None:
    """`lower` gets all arguments, in order. If it returns None, the graph calls the op's kernel."""
    call_kernel, declared = fallback_handler(op, add_to_fallback_set=False), op._schema.arguments

    def lowering(*args: Any, **kwargs: Any) -> Any:
        result = lower([*args, *(kwargs.get(x.name, x.default_value) for x in declared[len(args) :])])
        return call_kernel(*args, **kwargs) if result is None else result

    add_layout_constraint(op, None)  # type: ignore[arg-type]  # our kernels take any strides
    lowerings[op] = lowering


# Within a lowering


def is_tensor(x: Any) -> bool:
    return isinstance(x, TensorBox)


def note_uses(x: Any, count: int) -> None:
    x.mark_reuse(count)


def pointwise(function: Callable[..., Any], tensors: list[Any], device: torch.device, computed: torch.dtype) -> Any:
    """`function` gives one element of the type `computed`. Its argument loads that element of one of the tensors."""
    inputs = broadcast_tensors(*(to_dtype(maybe_copy_cpu_scalar(x, device), computed) for x in tensors))
    loaders = {id(x): broadcast.make_loader() for x, broadcast in zip(tensors, inputs, strict=True)}

    def element(index: Any) -> Any:
        return function(lambda x: loaders[id(x)](index))

    return Pointwise.create(device=device, dtype=computed, inner_fn=element, ranges=inputs[0].get_size())


def summed(x: Any, dims: list[int], dropped: list[int], dtype: torch.dtype) -> Any:
    x = lowerings[torch.ops.aten.sum.dim_IntList](x, dims, True) if dims else x
    return to_dtype(lowerings[torch.ops.aten.squeeze.dims](x, dropped) if dropped else x, dtype)


def number(x: Any, dtype: torch.dtype, device: torch.device) -> Any:
    if isinstance(x, int | float):
        return ops.constant(float(x), dtype)
    return IndexingConstant(index=x, dtype=dtype, device=device).make_loader()([])


def converted(value: Any, dtype: torch.dtype) -> Any:
    return ops.to_dtype(value, dtype)


def assembly(values: list[Any], text: str, constraints: str | None, dtype: torch.dtype) -> Any:
    return ops.inline_asm_elementwise(*values, asm=text, constraints=constraints, dtype=dtype)
