"""patch(): blocks, decorators, installations, threads, tasks and checkpoints."""

import asyncio
import contextlib
import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import ran_on_gradops, value_and_gradients
from patching import ALL, SLOPE_OF_TANH_AT_10, STOCK, block, in_thread, leaf, routed
from torch import distributions, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import gradops
from gradops import _build_info


def test_only_and_skip():
    for options, expected in [
        ({}, ALL),
        ({"only": "sqrt"}, ["sqrt"]),
        ({"only": ["tanh", "mod"]}, ["tanh", "remainder"]),
        ({"only": ["power", "expit", "inverse"]}, []),
        ({"only": ()}, []),
        ({"skip": {"remainder"}}, ["sqrt", "tanh"]),
        ({"only": iter(["sqrt", "tanh"]), "skip": "tanh"}, ["sqrt"]),
    ]:
        with gradops.patch(**options):
            assert routed() == expected


def test_bad_options():
    with pytest.raises(ValueError, match=r"gradops.patch: only names 'sqr'.*did you mean 'sqrt'"):
        gradops.patch(only=["sqr"])
    with pytest.raises(ValueError, match=r"gradops.patch: skip names 'conv2d', which is not routed; the routed ops"):
        gradops.patch(skip="conv2d")
    with pytest.raises(ValueError, match=r"'linear', which is not routed; the routed ops are abs, acos"):
        gradops.patch(only="linear")
    with pytest.raises(TypeError, match=r"gradops.patch: only takes names"):
        gradops.patch(only=[torch.sqrt])
    with pytest.raises(TypeError, match=r"gradops.patch: skip must be a name or several"):
        gradops.patch(skip=3)
    with pytest.raises(TypeError, match=r"gradops.patch: can decorate only"):
        gradops.patch()(nn.Tanh)


def test_the_innermost_block_decides_and_an_exception_restores():
    outer = gradops.patch(skip="sqrt")
    with outer:
        with pytest.raises(ZeroDivisionError), gradops.patch(only="sqrt"):
            assert routed() == ["sqrt"]
            with outer:
                assert routed() == ["tanh", "remainder"]
            raise ZeroDivisionError
        assert routed() == ["tanh", "remainder"]
    assert routed() == []


def test_decorator():
    @gradops.patch(only="tanh")
    def recurse(depth):
        """Its docstring."""
        return recurse(depth - 1) + routed() if depth else []

    @gradops.patch()
    def generate():
        yield routed()

    assert (recurse(2), recurse.__doc__) == (["tanh", "tanh"], "Its docstring.")
    assert [(inside, routed()) for inside in generate()] == [(ALL, [])]


def test_other_modes_may_begin_and_end_around_it():
    patch = gradops.patch()
    with torch.device("meta"), torch.overrides.BaseTorchFunctionMode():
        patch.install()
        assert torch.ones(1).is_meta and routed() == ALL
    torch.set_default_device("cpu")
    with gradops.patch(only="sqrt"):
        torch.set_default_device(None)
    assert routed() == ALL
    patch.undo()
    assert routed() == []


def test_threads_keep_their_own_blocks():
    shared, barrier = gradops.patch(), threading.Barrier(4, timeout=60)

    def work(scope):
        seen = set()
        for _ in range(20):
            with scope:
                barrier.wait()
                seen.add((*routed(), ran_on_gradops(distributions.Beta(leaf(1), 1).rsample())))
                barrier.wait()
        return seen

    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(work, [shared, shared, gradops.patch(only="sqrt"), STOCK]))
    assert seen == [{(*ALL, True)}, {(*ALL, True)}, {("sqrt", False)}, {(False,)}]


def test_a_compilation_in_another_thread_changes_nothing(monkeypatch):
    with gradops.patch():
        monkeypatch.setattr(torch.compiler, "_is_compiling_flag", True, raising=False)  # shared, before torch 2.16
    assert not ran_on_gradops(distributions.Beta(leaf(1), 1).rsample())
    assert not hasattr(distributions.Beta.rsample, "__wrapped__")


def test_a_block_cannot_end_in_another_thread():
    with gradops.patch() as patch, pytest.raises(RuntimeError, match="must end in the thread in which it began"):
        in_thread(lambda: patch.__exit__(None, None, None))


def test_the_whole_process_and_its_undo():
    first = gradops.patch().install()
    with ThreadPoolExecutor(1) as pool:
        assert routed() == pool.submit(routed).result() == ALL
        with gradops.patch(only="tanh"):
            second = gradops.patch(only="sqrt").install()
            assert (routed(), pool.submit(routed).result()) == (["tanh"], ["sqrt"])
        assert routed() == ["sqrt"]
        pool.submit(second.undo).result()
        assert routed() == ALL
        first.undo()
        first.undo()
        assert routed() == pool.submit(routed).result() == in_thread(routed) == []


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backward_is_patched", [False, True])
@pytest.mark.parametrize("forward_is_patched", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_checkpoint_recomputes_as_it_computed(reentrant, forward_is_patched, backward_is_patched):
    x = leaf(10)
    with gradops.patch(exact_tails=True) if forward_is_patched else STOCK:
        y = checkpoint(lambda x: checkpoint(block, x * 1, use_reentrant=reentrant), x, use_reentrant=reentrant)
    with gradops.patch(exact_tails=True) if backward_is_patched else STOCK:
        y.backward()
    assert x.grad.item() == pytest.approx(SLOPE_OF_TANH_AT_10 * forward_is_patched, rel=1e-5, abs=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_with_its_backward_in_another_thread(reentrant):
    x = leaf(10)
    with gradops.patch(exact_tails=True):
        y = checkpoint(block, x, use_reentrant=reentrant)
    in_thread(y.backward)
    assert x.grad.item() == pytest.approx(SLOPE_OF_TANH_AT_10, rel=1e-5)


def test_checkpointing_that_a_model_implements_itself():
    class Recompute(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return block(x)

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                return value_and_gradients(block, ctx.saved_tensors, grad)[1]

    x = leaf(10)
    with gradops.patch(exact_tails=True):
        Recompute.apply(x).backward()
    assert x.grad.item() == pytest.approx(SLOPE_OF_TANH_AT_10, rel=1e-5)


def test_undo_all_ends_installations_that_no_variable_holds():
    gradops.patch().install()
    gradops.patch(only="sqrt").install()
    assert routed() == ["sqrt"]
    gradops.patch.undo_all()
    assert routed() == []


def test_a_thread_that_was_running_does_not_follow_an_installation():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(routed).result()
        patch = gradops.patch().install()
        seen = pool.submit(routed).result(), in_thread(routed)
        patch.undo()
    assert seen == ([], ALL)


def test_decorating_a_module_gives_a_module():
    plain = nn.Sequential(nn.Linear(2, 2), nn.Tanh()).eval()
    patched = gradops.patch()(plain)
    assert list(patched.parameters()) == list(plain.parameters()) and not patched.training
    assert patched.train() is patched and plain.training and patched.append == plain.append
    for module in [patched, copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))]:
        assert ran_on_gradops(module(torch.ones(2)))
    patched.temperature = 5
    assert plain.temperature == 5
    assert not ran_on_gradops(plain(torch.ones(2)))


def stepping(scope):
    with scope:
        while True:
            yield routed()


def test_generators_keep_their_own_blocks():
    first, second = stepping(gradops.patch(only="sqrt")), stepping(gradops.patch(only="tanh"))
    assert [next(first), next(second), next(first), next(second)] == [["sqrt"], ["tanh"]] * 2
    with gradops.patch():
        assert (next(first), routed()) == (["sqrt"], ALL)
        first.close()
        assert (routed(), next(second)) == (ALL, ["tanh"])
    second.close()


def test_generators_may_share_one_patch():
    shared = gradops.patch(only="sqrt")
    first, second = stepping(shared), stepping(shared)
    next(first)
    with gradops.patch(only="tanh"):
        next(second)
        first.close()
        assert next(second) == ["sqrt"]
        second.close()
        assert routed() == ["tanh"]


def test_a_context_manager_made_of_a_generator_lends_its_block():
    @contextlib.contextmanager
    def only(name):
        with gradops.patch(only=name):
            yield

    with only("sqrt"):
        with only("tanh"):
            assert routed() == ["tanh"]
        assert routed() == ["sqrt"]


def test_asyncio_tasks_keep_their_own_blocks():
    async def work(scope):
        seen = []
        with scope:
            for _ in range(3):
                await asyncio.sleep(0)
                seen.append(routed())
        return seen

    async def three():
        return await asyncio.gather(*map(work, [gradops.patch(), gradops.patch(only="sqrt"), STOCK]))

    assert asyncio.run(three()) == [[ALL] * 3, [["sqrt"]] * 3, [[]] * 3]


@pytest.mark.skipif(not _build_info.CUDA, reason="only a build with CUDA hands the settings to the engine")
def test_a_backward_pass_in_a_thread_of_the_engine_inherits_the_patch():
    """Past a depth of 60 the engine hands a nested backward pass to a thread of its own, as it does for a GPU."""
    seen = {}

    class Nest(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, depth):
            ctx.depth = depth
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                seen[threading.get_ident()] = routed()
                if ctx.depth:
                    Nest.apply(leaf(1), ctx.depth - 1).backward()
            return grad, None

    with gradops.patch(only="tanh"):
        Nest.apply(leaf(1), 70).backward()
    assert list(seen.values()) == [["tanh"]] * 2


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": lambda: create_selective_checkpoint_contexts([])},
    ],
    ids=["reentrant", "plain", "selective"],
)
def test_a_checkpoint_recomputes_its_constants_to_the_bit(options):
    constant, x = torch.randn(1000), torch.ones(1000, requires_grad=True)

    def scale(x):
        with torch.no_grad():
            factor = constant.sigmoid()
        return x * (factor * constant.cos())

    with gradops.patch():
        y = checkpoint(scale, x, **options)
        y.sum().backward()
    assert torch.equal(x.grad, y)


def test_a_generator_takes_its_block_to_another_thread_or_task():
    generator = stepping(gradops.patch(only="sqrt"))
    assert [next(generator), in_thread(lambda: next(generator)), in_thread(routed)] == [["sqrt"], ["sqrt"], []]
    in_thread(generator.close)

    async def steps():
        with gradops.patch():
            yield routed()
            yield routed()

    async def in_separate_tasks(generator):
        seen = [await asyncio.ensure_future(anext(generator)) for _ in range(2)]
        await generator.aclose()
        return seen

    assert asyncio.run(in_separate_tasks(steps())) == [ALL, ALL]
    with pytest.raises(TypeError, match="can decorate only"):
        gradops.patch()(steps)
