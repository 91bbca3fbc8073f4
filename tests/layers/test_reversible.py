"""Reversible stacks give the ordinary gradient without keeping activations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from laminax import layers as tl
from laminax import shapes
from laminax.errors import ConfigError, LayerError
from laminax.layers.base import tree
from laminax.layers.base.calls import call_by_path
from laminax.layers.reversible import choices
from tests.layers.contract_cases import WEIGHTS, X, Y, Z
from tests.layers.long_sequences import KEY

Half, Swap = tl.ReversibleHalfResidual, tl.ReversibleSwap


class Scale(tl.ReversibleLayer):
    def init_weights_and_state(self, input_signature):
        self.weights = np.full(4, 1.5, np.float32)

    def forward(self, x):
        return x * self.weights

    def reverse(self, output, weights=None, state=None, new_state=None, rng=None):
        return output / self.weights


def results(model, inputs, rate=None, **options):
    """Outputs, new state and gradients, computed as the training step computes them."""
    model.init(shapes.signature(inputs), KEY)
    dropouts = [id(it) for it, _ in tree.walk(model) if isinstance(it, tl.Dropout) and rate]

    def score(vectors, weights, rate):
        stack, lent = (*vectors, *inputs[2:]), dict.fromkeys(dropouts, rate)
        outputs, state = call_by_path(
            model, stack, weights, model.named_state(), KEY, extra_state=lent, **options
        )
        return (outputs[0] * outputs[1] * Z).mean(), (outputs, state)

    return jax.jit(jax.grad(score, (0, 1), has_aux=True))(inputs[:2], model.named_weights(), rate)


def assert_same(actual, expected, tolerance=1e-5):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=tolerance), actual, expected)


def test_gradients_and_state_are_a_serials_with_shared_stateful_masked_and_users_layers():
    def layers():
        shared = tl.Dense(4)
        hide = tl.Fn("Hide", lambda x, mask: (jnp.where(mask[..., None], x, 0), mask), n_out=2)
        first = Half(shared, tl.BatchNorm(axis=(0, 1), momentum=0.5))
        return (
            first,
            Swap(),
            Scale(),
            tl.ReversibleSerial(Half(shared, tl.Tanh(), attention_layer=hide), name="in"),
        )

    inputs = X, Y, WEIGHTS
    *outer, inner = layers()
    ordinary = tl.Serial(outer, tl.Serial(inner.sublayers, name="in"))
    assert_same(results(tl.ReversibleSerial(layers()), inputs), results(ordinary, inputs))


@pytest.mark.parametrize(
    ("built", "lent", "options"),
    [(0.5, None, {}), (0.0, 0.5, {}), (0.5, None, {"mode": "eval", "precision": "bfloat16"})],
    ids=["own rate", "lent rate", "the call's mode and precision"],
)
def test_gradients_are_the_ordinary_ones_with_dropout(built, lent, options):
    def run(keep_activations):
        halves = [Half(tl.Dense(4), tl.Dropout(built)) for _ in range(2)]
        stack = tl.ReversibleSerial(halves[0], Swap(), halves[1], keep_activations=keep_activations)
        return results(stack, (X, Y), lent, **options)

    reversible = run(False)
    assert_same(reversible, run(True))
    (_, ((second_total, first_total), _)) = reversible
    dropped = np.asarray(first_total) == X, np.asarray(second_total) == Y
    assert dropped[0].any() == ("mode" not in options)
    assert "mode" in options or (dropped[0] != dropped[1]).any(), "each step has a mask of its own"


def test_the_backward_pass_keeps_no_more_arrays_for_more_layers():
    def n_kept(n_layers):
        stack = tl.ReversibleSerial([[Half(tl.Tanh()), Swap()] for _ in range(n_layers)])
        kept = jax.eval_shape(lambda inputs: jax.vjp(stack, inputs)[1], (X, Y))
        return sum(leaf.shape == X.shape for leaf in jax.tree.leaves(kept))

    assert n_kept(2) == n_kept(12) == 2


def test_a_choice_that_rounding_would_change_is_repeated():
    class Sign(tl.Layer):
        def forward(self, x):
            return jnp.where(choices.remember(self, x > 0), 3 * x, 5 * x)

    # Adding 1 to x and taking it away again leaves 0, which is on the other side.
    stack = tl.ReversibleSerial(Half(Sign()), Swap(), Half(tl.Fn("One", jnp.ones_like, n_in=1)))
    assert jax.jit(jax.grad(lambda x: stack((0.0, x))[1]))(1e-10) == 3


def test_reverse_gives_back_the_inputs_under_the_same_key():
    stack = tl.ReversibleSerial(Half(tl.Dense(4), tl.Dropout(0.5)), tl.ReversibleSelect([1, 0, 0]), Scale())
    weights, state = stack.init(shapes.signature((X, Y)), KEY)

    @jax.jit
    def there_and_back(inputs):
        outputs, new_state = stack.pure_fn(inputs, weights, state, KEY)
        return stack.reverse(outputs, weights, state, new_state, KEY)

    assert_same(there_and_back((X, Y)), (X, Y))


def test_half_precision_inputs_are_summed_in_float32():
    stack = tl.ReversibleSerial(Half(tl.Fn("Square", lambda x: x * x)))
    total, x = np.array([1, 64], jnp.bfloat16)
    assert jax.jit(stack)((total, x))[0].item() == 4097


def test_what_cannot_be_undone_is_refused():
    with pytest.raises(ConfigError, match="Dense_4 cannot"):
        tl.ReversibleSerial(Swap(), tl.Dense(4))
    with pytest.raises(ConfigError, match=r"drops the values at \[1\]"):
        tl.ReversibleSelect([2, 0])
    with pytest.raises(LayerError, match=r"cannot add float32\[2, 5, 1\] to float32\[2, 5, 4\]"):
        Half(tl.Dense(1)).init(shapes.signature((X, Y)))
    with pytest.raises(LayerError, match="Unfinished does not define reverse"):
        unfinished = type("Unfinished", (tl.ReversibleLayer,), {"forward": lambda self, x: x})
        jax.eval_shape(jax.grad(tl.ReversibleSerial(unfinished())), 1.0)
