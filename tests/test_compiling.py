"""A program that is compiled in parts does what it does under `jax.jit`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from laminax import compiling, models, optimizers
from laminax import layers as tl
from laminax.compiling import choice, graph, parts
from laminax.supervised import EvalTask, Loop, TrainTask

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def compiled_parts(monkeypatch):
    """Cuts every program that has repeats, however small. Lists how often each executable is used."""
    uses, lowered = [], parts.Partition._lowered

    def counting(program, compiler):
        for equal, it in lowered(program, compiler):
            uses.append(len(equal))
            yield equal, it

    monkeypatch.setattr(parts.Partition, "_lowered", counting)
    monkeypatch.setattr(choice, "_MAX_OPS", 0)
    monkeypatch.setattr(graph, "_MIN_OPS_IN_PART", 24)
    return uses


@pytest.fixture
def tiny_parts(compiled_parts, monkeypatch):
    monkeypatch.setattr(graph, "_MIN_OPS_IN_PART", 2)
    return compiled_parts


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


def chain(step, n=5):
    def run(x):
        for index in range(n):
            x = step(jnp.sin(x), index)
        return x

    return run


def test_the_number_of_executables_does_not_grow_with_the_depth(tiny_parts):
    def loss(kernels):
        return chain(lambda x, index: x @ kernels[index], len(kernels))(X).sum()

    counts = []
    for depth in (6, 40):
        kernels = list(np.random.default_rng(0).normal(0, 0.6, (depth, 4, 4)).astype(np.float32))
        assert_same(compiling.jit(jax.grad(loss))(kernels), jax.grad(loss)(kernels))
        counts.append(len(tiny_parts))
        tiny_parts.clear()
    assert 2 <= counts[0] == counts[1]


@pytest.mark.parametrize(
    "step",
    [
        lambda x, index: x * (index + 0.5),
        lambda x, index: x + np.full(4, index, np.float32),
        lambda x, index: jnp.copysign(x, [0.0, -0.0][index % 2]) - 0.3,
        lambda x, index: jax.lax.scan(lambda x, _: (x * 0.9 + index, None), x, length=2)[0],
        lambda x, index: x - jnp.cos(x) if index != 3 else jnp.cos(x) - x,
        lambda x, index: jnp.roll(x, 1, index % 2),
    ],
    ids=["number", "array", "signed zero", "loop's body", "operands' order", "parameter"],
)
def test_repeats_that_only_look_alike_keep_their_differences(tiny_parts, step):
    function = chain(step, 7)
    assert_same(compiling.jit(function)(X), jax.jit(function)(X))


def test_donated_arrays_are_overwritten_through_a_cond_and_every_result_is_its_own(tiny_parts):
    def step(state, kept, applies):
        def update(arrays):
            return [jnp.sin(it) * 2 for it in arrays]

        arrays = jax.lax.cond(applies, update, lambda same: same, state["arrays"])
        total = chain(lambda x, _: x + 1)(kept)
        return {"arrays": arrays, "b": total, "c": total, "d": kept, "e": jnp.float32(2), "f": state["f"]}

    def initial():
        return {"arrays": [jnp.array(X + it) for it in range(4)], "e": jnp.ones(()), "f": jnp.arange(2)} | {
            name: jnp.array(X) for name in "bcd"
        }

    ours, theirs, kept = initial(), initial(), jnp.array(X)
    in_parts, whole = compiling.jit(step, donate_argnums=0), jax.jit(step)
    for applies in (True, False, True):
        before = [it.unsafe_buffer_pointer() for it in ours["arrays"]]
        ours, theirs = in_parts(ours, kept, applies), whole(theirs, kept, applies)
        assert_same(ours, theirs)
        assert [it.unsafe_buffer_pointer() for it in ours["arrays"]] == before
        assert len({it.unsafe_buffer_pointer() for it in [kept, *jax.tree.leaves(ours)]}) == 10
    assert 4 in tiny_parts


def test_it_is_traced_again_only_for_new_shapes_or_settings_and_works_under_transforms(tiny_parts):
    traces = []

    def function(x):
        traces.append(jax.config.jax_default_matmul_precision)
        return chain(lambda x, _: x * 2)(x)

    compiled, expected = compiling.jit(function), chain(lambda x, _: x * 2)
    for x in (X, X + 1, X[:2], X):
        assert_same(compiled(x), expected(x))
    with jax.default_matmul_precision("highest"):
        compiled(X)
    assert traces == [None, None, "highest"]
    assert len(tiny_parts) >= 3
    assert_same(jax.grad(lambda x: compiled(x).sum())(X), jax.grad(lambda x: expected(x).sum())(X))


def test_it_works_under_a_transform_that_reaches_none_of_its_arguments(tiny_parts):
    function = chain(lambda x, index: x * (index + 0.5))
    compiled = compiling.jit(function)
    assert_same(jax.jit(lambda shift: compiled(X) + shift)(1.0), function(X) + 1)
    assert_same(compiled(X), function(X))
    assert tiny_parts

    def slope(jit):
        return jax.grad(lambda factor: jit(chain(lambda x, _: x * factor))(X)[0, 0])(2.0)

    assert_same(slope(compiling.jit), slope(jax.jit))


def test_debug_nans_names_the_operation_that_went_wrong(tiny_parts):
    with jax.debug_nans(), pytest.raises(FloatingPointError, match="encountered in log"):
        compiling.jit(chain(lambda x, _: jnp.log(x - 2)))(X)


def test_whether_a_program_is_cut_does_not_depend_on_earlier_calls(tiny_parts):
    def function(x):
        return chain(lambda x, _: x * 2, len(x))(x)

    compiled, long = compiling.jit(function), np.arange(9.0)
    for x, is_cut in [(long[:1], False), (long, True), (long[:2], False)]:
        tiny_parts.clear()
        assert_same(compiled(x), function(x))
        assert bool(tiny_parts) == is_cut


def test_a_program_with_effects_keeps_them(tiny_parts):
    seen = []

    def step(x, index):
        jax.debug.callback(lambda it: seen.append(int(it)), index, ordered=True)
        return x

    compiling.jit(chain(step))(X)
    jax.effects_barrier()
    assert seen == [0, 1, 2, 3, 4]


def test_a_program_is_cut_only_if_it_is_deep_and_its_arrays_are_large():
    def pays(depth, size):
        x = jax.ShapeDtypeStruct((size,), np.float32)
        block = jax.jit(chain(lambda x, _: x * x, 200))
        return choice._Plan(jax.jit(chain(lambda x, _: block(x), depth)).trace(x), None).pays

    assert [pays(12, 2**20), pays(4, 2**20), pays(12, 64), pays(100, 64)] == [True, False, False, True]


@pytest.mark.slow
def test_a_run_in_parts_matches_the_whole_program_and_resumes_to_the_same_bits(
    compiled_parts, monkeypatch, tmp_path
):
    tokens = np.random.default_rng(0).integers(0, 20, (4, 8))
    batch = tokens, tokens, np.ones(tokens.shape, np.float32)

    def trained(folder, *n_steps):
        for n in n_steps:
            model = models.TransformerLM(20, 8, 16, 4, 2, 8, dropout=0.2)
            task = TrainTask(itertools.repeat(batch), tl.CrossEntropyLoss(), optimizers.Momentum(0.1))
            evaluation = EvalTask([batch], [tl.CrossEntropyLoss()])
            loop = Loop(model, task, eval_tasks=evaluation, output_dir=tmp_path / folder, progress=False)
            loop.run(n)
        return loop.model.named_weights(), np.float32(loop.run_evals()["CrossEntropyLoss"])

    straight = trained("straight", 3)
    assert compiled_parts.count(4) >= 4  # Forward, backward, update and evaluation.
    jax.tree.map(np.testing.assert_array_equal, trained("resumed", 2, 1), straight)
    monkeypatch.setattr(choice._Plan, "pays", False)
    assert_same(straight, trained("whole", 3))
