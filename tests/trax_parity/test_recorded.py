"""With the same weights, laminax gives what Trax 1.4.1 was recorded to give."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

import laminax
from tests.trax_parity import cases, observe

RECORDING = observe.load_recording()
# Trax takes a batch whole if the chunks do not divide it, which defeats the bound on memory.
DIFFERENT_ON_PURPOSE = ["Chunk(LessFirstRow,3)"]
RUNNABLE = [
    case
    for case in cases.LAYERS
    if "fails" not in RECORDING["layers"][case.name] and case.name not in DIFFERENT_ON_PURPOSE
]


def each(argument, items):
    return pytest.mark.parametrize(
        argument, items, ids=lambda item: getattr(item, "name", None) or item.label
    )


def assert_matches(tree, recorded):
    actual, expected = jax.tree.leaves(tree), observe.decode(recorded)
    assert observe.leaf_shapes(actual) == observe.leaf_shapes(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert np.asarray(ours).dtype.kind == theirs.dtype.kind
        np.testing.assert_allclose(np.float64(ours), np.float64(theirs), rtol=1e-5, atol=1e-5)


def assert_same_spread(values, recorded):
    """The deviation gives the scale, and the bound tells a uniform draw from a normal one."""
    spread = observe.spread(values)
    assert spread["std"] == pytest.approx(recorded["std"], rel=0.03)
    assert spread["bound"] == pytest.approx(recorded["bound"], rel=0.25)


@each("case", RUNNABLE)
def test_a_layer_has_traxs_counts_leaves_and_outputs(case):
    recorded = RECORDING["layers"][case.name]
    layer, inputs = observe.initialised(laminax, case)
    assert (layer.n_in, layer.n_out) == (recorded["n_in"], recorded["n_out"])
    assert observe.leaf_shapes(layer.weights) == recorded["weights"]

    outputs, new_state = observe.forward(layer, inputs)
    if "outputs" in recorded:
        assert_matches(outputs, recorded["outputs"])
    if "new_state" in recorded:
        assert_matches(new_state, recorded["new_state"])


@each("build", cases.FUNCTIONS)
def test_a_function_gives_traxs_result(build):
    assert_matches(build(laminax), RECORDING["functions"][build.label])


@pytest.mark.parametrize(
    ("case", "leaves"),
    cases.FIXED_INITIAL_WEIGHTS,
    ids=[case.name for case, _ in cases.FIXED_INITIAL_WEIGHTS],
)
def test_weights_that_are_not_random_start_at_traxs_values(case, leaves):
    initial = observe.initial_leaves(laminax, case)[leaves]
    assert_matches(initial, RECORDING["fixed_initial_weights"][case.name])


@each("case", cases.DEFAULT_INITIALIZERS)
def test_a_layers_first_weights_are_drawn_at_traxs_scale(case):
    assert_same_spread(observe.initial_leaves(laminax, case)[0], RECORDING["default_initializers"][case.name])


@each("build", cases.INITIALIZERS)
def test_an_initializer_draws_at_traxs_scale(build):
    assert_same_spread(observe.drawn(laminax, build), RECORDING["initializers"][build.label])


def test_the_recording_holds_exactly_these_cases():
    assert list(RECORDING["layers"]) == [case.name for case in cases.LAYERS]


def test_every_layer_and_model_on_the_sheet_has_a_case():
    sheet = Path(__file__).with_name("sheet.txt").read_text(encoding="utf-8")
    sections = "".join(re.findall(r"^\[(?:layers|models)\]\n(.*?)\n\n", sheet, re.MULTILINE | re.DOTALL))
    kept = set(re.findall(r"^(?!BERT)\w+", sections, re.MULTILINE))
    recorded = {name.partition("(")[0] for section in RECORDING.values() for name in section}
    assert kept - recorded == {"Layer", "Fn", "PureLayer", "ReversibleLayer", "InitializerFromFile"}
