"""The one contract that every layer keeps."""

import copy
import importlib
import inspect
import pkgutil

import cloudpickle
import jax
import numpy as np
import pytest

from laminax import layers as tl
from laminax import shapes
from laminax.layers.base import tree
from tests.layers import contract_cases, shifting

CASES = {
    name: case
    for module in pkgutil.iter_modules(contract_cases.__path__, f"{contract_cases.__name__}.")
    for name, case in importlib.import_module(module.name).CASES.items()
}
KEY = np.array([0, 7], np.uint32)


def assert_close(actual, expected, tolerance=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=False)


def attributes(layer):
    return [{name: id(value) for name, value in vars(it).items()} for it, _ in tree.walk(layer)]


def is_float(array):
    return np.issubdtype(array.dtype, np.floating)


def test_every_public_layer_is_in_the_table():
    def makes_a_layer(thing):
        if inspect.isclass(thing):
            return issubclass(thing, tl.Layer) and thing is not tl.Layer
        return callable(thing) and inspect.signature(thing).return_annotation in (tl.Layer, tl.Serial)

    assert {name for name in tl.__all__ if makes_a_layer(getattr(tl, name))} - CASES.keys() == set()


@pytest.mark.parametrize("name", CASES)
def test_layer_keeps_the_contract(name, tmp_path):
    case = CASES[name]
    layer, inputs, signature = case.build(), case.inputs, shapes.signature(case.inputs)

    inferred = layer.output_signature(signature), layer.weights_and_state_signature(signature)
    assert layer.named_weights() == {}, "inferring allocates nothing"
    weights, state = layer.init(signature, KEY)
    compiled = jax.jit(layer.pure_fn)(inputs, weights, state, KEY)
    eager = layer.pure_fn(inputs, weights, state, KEY)
    assert inferred == shapes.signature((eager[0], (weights, state)))
    assert_close(compiled, eager)

    before = attributes(layer)
    layer.pure_fn(inputs, jax.tree.map(lambda weight: np.asarray(weight) * 2, weights), state, KEY)
    assert attributes(layer) == before, "pure_fn changes no object"

    layer.save_to_file(tmp_path / "layer")
    loaded = case.build()
    loaded.init_from_file(tmp_path / "layer")
    for twin in (loaded, copy.deepcopy(layer), cloudpickle.loads(cloudpickle.dumps(layer))):
        assert_close(twin.forward_with_state(inputs, rng=KEY), eager, tolerance=0)

    if case.differentiable:
        assert_gradient_matches_finite_differences(layer, case)
    if case.decodes:
        assert_decoding_matches_the_full_pass(layer, inputs)
    if shifting.paths_of_linear_layers(layer):
        assert_children_are_called(layer, case)


def assert_children_are_called(layer, case):
    replaced, expected = shifting.with_subclasses(layer), shifting.with_shifted_weights(layer)
    for mode in ("train", "eval", "predict")[: 2 + case.decodes]:
        ours, theirs = (
            it.forward_with_state(case.inputs, rng=KEY, mode=mode)[0] for it in (replaced, expected)
        )
        assert_close(ours, theirs, tolerance=1e-4)


def assert_gradient_matches_finite_differences(layer, case):
    generator = np.random.default_rng(0)
    leaves, structure = jax.tree.flatten(jax.device_get((case.inputs, layer.weights)))
    directions = [generator.normal(size=leaf.shape) if is_float(leaf) else None for leaf in leaves]

    def widened(leaf):
        return leaf.astype(np.float64) if is_float(leaf) else leaf

    def score(distance):
        moved = [
            it if way is None else widened(it) + distance * way
            for it, way in zip(leaves, directions, strict=True)
        ]
        state = jax.tree.map(widened, jax.device_get(layer.state))
        outputs = jax.tree.leaves(layer.pure_fn(*structure.unflatten(moved), state, KEY)[0])
        probes = np.random.default_rng(1)
        return sum((output * probes.normal(size=output.shape)).sum() for output in outputs) + 0.0 * distance

    with jax.enable_x64():
        value_and_slope, step = jax.jit(jax.value_and_grad(score)), case.step
        measured = (value_and_slope(step)[0] - value_and_slope(-step)[0]) / (2 * step)
        np.testing.assert_allclose(value_and_slope(0.0)[1], measured, rtol=1e-3, atol=1e-4)


def assert_decoding_matches_the_full_pass(layer, inputs):
    full, _ = layer.forward_with_state(inputs, mode="eval")
    decode = jax.jit(lambda chunk, state: layer.forward_with_state(chunk, state=state, mode="predict"))
    state, pieces = layer.state, []
    for start, end in [(0, 2), *((at, at + 1) for at in range(2, full.shape[1]))]:
        piece, state = decode(jax.tree.map(lambda x, part=slice(start, end): x[:, part], inputs), state)
        pieces.append(piece)
    assert_close(np.concatenate(pieces, axis=1), full)
