import jax
import numpy as np
import pytest

from laminax import layers as tl
from laminax.errors import ConfigError, LayerError
from laminax.shapes import ShapeDtype
from tests.layers.contract_cases import floats
from tests.layers.running import KEY, after_ragged_prompts, initialised, run

X = floats(3, 6, 5)
STARTS = np.arange(6) == np.array([[0], [2], [5]])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm_step(x, state, kernel, bias):
    memory, output = np.split(state, 2, axis=-1)
    i, j, f, o = np.split(np.hstack([x, output]) @ kernel + bias, 4, axis=-1)
    memory = sigmoid(f) * memory + sigmoid(i) * np.tanh(j)
    return np.hstack([memory, sigmoid(o) * np.tanh(memory)])


def gru_step(x, state, gate_kernel, gate_bias, kernel, bias):
    u, r = np.split(sigmoid(np.hstack([x, state]) @ gate_kernel + gate_bias), 2, axis=-1)
    return u * state + (1 - u) * np.tanh(np.hstack([x, r * state]) @ kernel + bias)


def lively_gru(n_units):
    return tl.GRUCell(n_units, kernel_initializer=tl.GlorotUniformInitializer())


@pytest.mark.parametrize(("cell", "step"), [(tl.LSTMCell(2), lstm_step), (lively_gru(2), gru_step)])
def test_each_episode_follows_the_equations_from_a_zero_state(cell, step):
    layer, state = tl.ResetCore(cell, return_state=True, initial_state=True), floats(3, cell.d_state)
    outputs, last_state = run(layer, (X, STARTS, state))
    for position in range(6):
        state = step(X[:, position], state * ~STARTS[:, position, None], *jax.device_get(cell.weights))
        np.testing.assert_allclose(outputs[:, position], state[:, -2:], atol=1e-6)
    np.testing.assert_allclose(last_state, state, atol=1e-6)


@pytest.mark.parametrize(("build", "precision"), [(lively_gru, "float32"), (tl.LSTMCell, "bfloat16")])
def test_the_gathered_gradient_equals_that_of_a_plain_scan(build, precision):
    cell = build(2)
    inputs = X, STARTS, floats(3, cell.d_state)

    def gradients(layer):
        # Compiled before it is differentiated, so that the rules are traced after the policy has ended.
        @jax.jit
        def score(weights, x, state):
            outputs, _ = layer.pure_fn((x, STARTS, state), weights, (), KEY, precision=precision)
            return sum((it * floats(*it.shape)).sum() for it in outputs)

        weights = initialised(layer, inputs).weights
        return jax.tree.leaves(jax.jit(jax.grad(score, (0, 1, 2)))(weights, X, inputs[2]))

    gathered = gradients(tl.ResetCore(cell, return_state=True, initial_state=True))
    plain = gradients(tl.ResetCore(tl.Serial(cell), cell.d_state, return_state=True, initial_state=True))
    for actual, expected in zip(gathered, plain, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_a_subclass_that_changes_forward_is_obeyed():
    class Mute(tl.GRUCell):
        def forward(self, inputs):
            output, state = super().forward(inputs)
            return 0 * output, state

    assert not run(tl.Recurrent(Mute(2)), X).any()


def test_sru_projects_an_input_of_another_width_onto_its_highway():
    layer, memory = tl.SRU(2), 0
    outputs = run(layer, X)
    kernel, bias = jax.device_get(layer.weights)
    for position in range(6):
        r, f, y, x = np.split(X[:, position] @ kernel + bias, 4, axis=-1)
        memory = sigmoid(f) * memory + sigmoid(-f) * y
        expected = sigmoid(r) * memory + sigmoid(-r) * np.sqrt(3) * x
        np.testing.assert_allclose(outputs[:, position], expected, atol=1e-5)


@pytest.mark.parametrize("layer", [tl.LSTM(2), tl.SRU(5)], ids=repr)
def test_decoding_goes_on_from_the_end_of_each_prompt(layer):
    lengths = [5, 1, 3]
    expected = run(layer, X)[range(3), lengths]
    np.testing.assert_allclose(after_ragged_prompts(layer, X, lengths), expected, atol=1e-6)


def test_names_and_paths():
    model = initialised(tl.Serial(tl.LSTM(2), tl.Bidirectional(tl.GRU(3))), X)
    assert list(model.named_weights())[1:3] == [
        "lstm_0/cell/bias",
        "bidirectional_0/forward/gru_0/cell/gate_kernel",
    ]
    assert [repr(tl.LSTM(4, return_state=True)), repr(tl.GRU(4)), repr(tl.SRU(4))] == [
        "LSTM_4_out2",
        "GRU_4",
        "SRU_4",
    ]


@pytest.mark.parametrize(
    ("layer", "signature", "complaint"),
    [
        (tl.LSTM(2), ShapeDtype((3, 6), np.int32), "need an Embedding first"),
        (
            tl.LSTM(2, initial_state=True),
            (ShapeDtype((3, 6, 5)), ShapeDtype((3, 2))),
            "state of width 4, got",
        ),
        (
            tl.ResetCore(tl.GRUCell(2)),
            (ShapeDtype((3, 6, 5)), ShapeDtype((3, 1))),
            r"starts of shape \[3, 6\]",
        ),
        (initialised(tl.GRU(2), X), ShapeDtype((3, 6, 4)), "inputs of width 5, got width 4"),
    ],
)
def test_an_input_that_does_not_fit_is_refused(layer, signature, complaint):
    with pytest.raises(LayerError, match=complaint):
        layer.output_signature(signature)


def test_a_layer_that_is_not_initialised_says_so():
    with pytest.raises(LayerError, match="has no weights yet"):
        tl.LSTM(2)(X)


def test_a_cell_must_have_a_state_of_known_width():
    with pytest.raises(ConfigError, match="two inputs and two outputs"):
        tl.Recurrent(tl.Dense(2))
    with pytest.raises(ConfigError, match="Give d_state"):
        tl.Recurrent(tl.Swap())
