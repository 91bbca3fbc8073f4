"""Running a case against a package, in the same way for the recording and for the comparison."""

import json
from pathlib import Path

import jax
import numpy as np

from tests.trax_parity import cases

RECORDING = Path(__file__).with_name("recording.json")


def initialised(package, case):
    """The case's layer after `init`, and its inputs in the form that a layer takes."""
    layer = case.build(package)
    inputs = case.inputs[0] if len(case.inputs) == 1 else case.inputs
    layer.init(package.shapes.signature(inputs))
    return layer, inputs


def forward(layer, inputs):
    """Outputs and new state under seeded weights, compiled as one program."""
    leaves, structure = jax.tree.flatten(layer.weights)
    weights = structure.unflatten([cases.seeded_weight(i, np.shape(leaf)) for i, leaf in enumerate(leaves)])
    return jax.jit(layer.pure_fn)(inputs, weights, layer.state, jax.random.PRNGKey(0))


def initial_leaves(package, case):
    return jax.tree.leaves(initialised(package, case)[0].weights)


def drawn(package, build):
    return build(package)(cases.INITIALIZER_SHAPE, jax.random.PRNGKey(0))


def leaf_shapes(tree):
    return [list(np.shape(leaf)) for leaf in jax.tree.leaves(tree)]


def spread(values):
    return {"std": float(np.std(values)), "bound": float(np.abs(values).max())}


def encode(tree):
    """A tree's arrays as JSON values. Printing a float32 gives the shortest digits that restore it."""
    return [
        {"dtype": leaf.dtype.name, "shape": leaf.shape, "values": " ".join(map(str, _numbers(leaf).ravel()))}
        for leaf in map(np.asarray, jax.tree.leaves(tree))
    ]


def decode(arrays):
    return [
        np.array(array["values"].split(), np.float64).astype(array["dtype"]).reshape(array["shape"])
        for array in arrays
    ]


def load_recording():
    return json.loads(RECORDING.read_text(encoding="utf-8"))


def _numbers(array):
    return array.astype(np.int32) if array.dtype == bool else array
