import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from laminax import layers as tl
from laminax import models, optimizers
from laminax.errors import CheckpointError, ConfigError
from laminax.layers.base import tree
from laminax.ops import blockwise
from laminax.shapes import signature
from laminax.supervised import Loop, TrainTask
from laminax.supervised.decoding import autoregressive_sample

KEY = np.array([0, 7], np.uint32)
X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
SEQUENCES = np.random.default_rng(1).normal(size=(2, 6, 4)).astype(np.float32)
TOKENS = np.int32([[3, 1, 4, 1], [5, 2, 6, 2]])


def ready(model, inputs=X):
    model.init(signature(inputs), KEY)
    return model


def language_model(**settings):
    return ready(models.TransformerLM(7, 8, 8, 2, 2, 16, dropout=0.0, **settings), TOKENS)


class LowRank(tl.Layer):
    weight_names = ("down", "up")

    def __init__(self, base):
        super().__init__()
        self.base = base

    def init_weights_and_state(self, input_signature):
        self.weights = np.ones((input_signature.shape[-1], 1)), np.zeros((1, self.base.n_units))

    def forward(self, x):
        return self.base(x) + x @ self.weights[0] @ self.weights[1]


def test_layer_at_takes_a_whole_path_and_suggests_a_near_one():
    model = language_model()
    assert (
        tl.layer_at(model, "block_1/attention/query").kernel
        is model.named_weights()["block_1/attention/query/kernel"]
    )
    with pytest.raises(ConfigError, match='Did you mean "block_1/attention/query"'):
        tl.layer_at(model, "block_1/attention/querry")


@pytest.mark.parametrize(
    "edit", [lambda it: tl.replace(it, "quer", LowRank), lambda it: tl.capture(it, TOKENS, "quer")]
)
def test_a_pattern_that_matches_nothing_is_an_error(edit):
    with pytest.raises(ConfigError, match=r'"quer" matches no layer\. Did you mean "query"'):
        edit(language_model())


def test_a_wrapper_takes_the_path_and_the_result_trains_saves_and_decodes(tmp_path):
    model = language_model()
    before = jax.device_get(model.named_weights())
    adapted = tl.replace(model, "block_*/query", LowRank)
    added = {f"block_{at}/attention/query/{it}" for at in "01" for it in ("down", "up")}
    assert adapted.named_weights().keys() == before.keys() | added
    assert_allclose(adapted(TOKENS), model(TOKENS), atol=1e-6)

    batches = [(TOKENS, TOKENS, np.ones((2, 4)))] * 3
    Loop(adapted, TrainTask(batches, tl.CrossEntropyLoss(), optimizers.SGD(0.5)), progress=False).run(3)
    assert np.abs(adapted.named_weights()["block_0/attention/query/up"]).max() > 0
    np.testing.assert_equal(jax.device_get(model.named_weights()), before)
    assert not set(tree.layers(model)) & set(tree.layers(adapted))

    adapted.save_to_file(tmp_path / "adapted")
    again = tl.replace(models.TransformerLM(7, 8, 8, 2, 2, 16, dropout=0.0), "query", LowRank)
    again.init_from_file(tmp_path / "adapted")
    tokens = [3]
    for _ in range(3):
        tokens.append(int(adapted(np.int32([[*tokens, 0]]))[0, -1].argmax()))
    assert autoregressive_sample(again, [[3]], temperature=0, eos_id=None, max_length=3).tolist() == [
        tokens[1:]
    ]


def test_unnamed_siblings_keep_their_paths_and_only_weights_that_fit_carry_over():
    model = ready(tl.Serial(tl.Dense(3), tl.Dense(3), tl.Dense(2)))
    assert (
        list(tl.replace(model, "dense_0", lambda _: tl.Relu()).named_weights())
        == list(model.named_weights())[2:]
    )
    wider = tl.replace(model, "dense_2", lambda _: tl.Dense(5))
    assert wider(X).shape == (4, 5)
    assert_array_equal(wider.named_weights()["dense_1/kernel"], model.named_weights()["dense_1/kernel"])


def test_a_shared_layer_is_replaced_once_in_every_place():
    shared, calls = tl.Dense(3, name="shared"), []
    model = ready(tl.Serial(shared, tl.Residual(shared)))
    doubled = tl.replace(
        model, "shared", lambda it: calls.append(it) or [it, tl.Fn("Twice", lambda x: 2 * x)]
    )
    kernel, bias = shared.weights
    first = 2 * (X @ kernel + bias)
    assert_allclose(doubled(X), first + 2 * (first @ kernel + bias), atol=1e-5)
    assert len(calls) == 1 and list(doubled.named_weights()) == ["shared/kernel", "shared/bias"]


def test_a_layer_of_another_model_or_of_the_original_is_not_changed_by_being_put_in():
    model, donor = (
        ready(tl.Serial(tl.Dense(3, name="a"), tl.Dense(3, name="b"))),
        ready(tl.Dense(3, name="own")),
    )
    grafted, tied = (tl.replace(model, "b", lambda _, it=it: it) for it in (donor, tl.layer_at(model, "a")))
    assert_array_equal(grafted.named_weights()["b/kernel"], donor.named_weights()["own/kernel"])
    assert list(tied.named_weights()) == ["a/kernel", "a/bias"] and len(model.named_weights()) == 4
    assert tl.layer_at(tied, "a") is not tl.layer_at(model, "a")


@pytest.mark.parametrize(
    ("new", "message"), [(None, "returned None"), (tl.Add(), "takes 1 values and gives 1")]
)
def test_a_replacement_that_cannot_stand_there_is_refused(new, message):
    with pytest.raises(ConfigError, match=message):
        tl.replace(tl.Serial(tl.Dense(2)), "dense_0", lambda _: new)


@pytest.mark.parametrize("resets", [False, True])
def test_a_replaced_cell_is_called_at_every_position(resets):
    class Raised(tl.LSTMCell):
        def forward(self, inputs):
            output, state = super().forward(inputs)
            return output + 1, state

    inputs = (SEQUENCES, np.arange(12).reshape(2, 6) % 4 == 0) if resets else SEQUENCES
    model = ready((tl.ResetCore if resets else tl.Recurrent)(tl.LSTMCell(3, name="cell")), inputs)
    assert_allclose(tl.replace(model, "cell", lambda _: Raised(3))(inputs), model(inputs) + 1, atol=1e-5)


def test_long_attention_calls_a_replaced_dropout_on_its_weights(monkeypatch):
    monkeypatch.setattr(blockwise, "TILE", 4)
    model, inputs = tl.DotProductCausalAttention(), (SEQUENCES,) * 3
    halved = tl.replace(model, "dropout_0", lambda _: tl.Fn("Half", lambda weights: weights / 2))
    assert_allclose(halved(inputs), model(inputs) / 2, atol=1e-6)


def test_a_subclass_of_a_metric_is_what_training_lowers():
    class Negated(tl.Metric):
        def forward(self, inputs, weights=()):
            return -super().forward(inputs)

    model = ready(tl.Dense(1, use_bias=False), np.ones((1, 1), np.float32))
    tl.set_named_weights(model, {"dense_0/kernel": [[2.0]]})
    loss = Negated("Output", lambda y: tl.Totals(y.sum(), 1.0), 1)
    Loop(model, TrainTask([(np.ones((1, 1)),)], loss, optimizers.SGD(0.5)), progress=False).run(1)
    assert model.weights.tolist() == [[2.5]]


@pytest.mark.parametrize("compiles", [False, True])
def test_capture_gives_the_outputs_of_layers_that_are_otherwise_fused(compiles):
    model = ready(tl.Accelerate(tl.Remat(tl.CausalAttention(4, name="attention"))), SEQUENCES)

    def run(x, weights):
        return tl.capture(model, x, "query", "key", "dropout_0", weights=weights)

    outputs, seen = (jax.jit(run) if compiles else run)(SEQUENCES, model.weights)
    weights = model.named_weights()
    query, key = (
        SEQUENCES @ weights[f"attention/{it}/kernel"] + weights[f"attention/{it}/bias"]
        for it in ("query", "key")
    )
    odds = np.exp(query @ key.swapaxes(1, 2) / 2) * np.tri(6)
    assert_allclose(seen["attention/query"], query, atol=1e-5)
    assert_allclose(
        seen["attention/dot_product_causal_attention_0/dropout_0"][:, 0],
        odds / odds.sum(-1, keepdims=True),
        atol=1e-5,
    )
    assert_allclose(outputs, model(SEQUENCES), atol=1e-5)


def test_capture_takes_the_outermost_matches_and_a_tied_embedding_once():
    _, seen = tl.capture(model := language_model(tie_embeddings=True), TOKENS, "block_*", "embedding")
    assert list(seen) == ["embedding", "block_0", "block_1"]
    assert_array_equal(seen["embedding"][:, 1:], model.named_weights()["embedding/table"][TOKENS[:, :-1]])


def test_capture_through_loops_branches_and_repeated_calls():
    def square():
        return tl.Fn("Square", lambda x: x * x)

    assert_allclose(tl.capture(tl.Chunk(square(), 3), X, "square_0")[1]["square_0"], X**2)
    scan = tl.Scan(square(), axis=1, n_carry=0)
    assert_allclose(tl.capture(scan, SEQUENCES, "square_0")[1]["square_0"], SEQUENCES**2)
    twice = tl.capture(tl.Serial([square()] * 2), X, "square_0")[1]["square_0"]
    assert_allclose(twice, [X**2, X**4], rtol=1e-6)
    choice = tl.Cond(tl.Fn("Flag", lambda flag: flag), square())
    assert_allclose(
        [tl.capture(choice, (it, X), "square_0")[1]["square_0"] for it in (True, False)], [X**2, 0 * X]
    )


def test_a_captured_output_inside_a_reversible_stack_has_a_gradient():
    stack = tl.ReversibleSerial(
        tl.ReversibleHalfResidual(tl.Fn("Square", lambda x: x * x)), tl.ReversibleSwap()
    )
    assert jax.grad(lambda x: tl.capture(stack, (jnp.ones(()), x), "square_0")[1]["square_0"])(3.0) == 6


def test_set_named_weights_sets_all_that_it_is_given_or_none():
    layer = ready(tl.Dense(2, name="head"))
    tl.set_named_weights(layer, {"head/bias": np.array([1, 2], np.float64)})
    for wrong, message in [
        ({"head/kernel": np.ones((2, 3))}, "misshapen"),
        ({"head/kernal": X}, 'mean "head/kernel"'),
    ]:
        with pytest.raises(CheckpointError, match=message):
            tl.set_named_weights(layer, {"head/bias": np.zeros(2)} | wrong)
    assert layer.weights[1].tolist() == [1, 2] and layer.weights[1].dtype == np.float32


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_new_layers_take_the_mode_of_their_neighbours(mode):
    other = {"train": "eval", "eval": "train"}[mode]
    model = tl.Serial(
        tl.Serial(tl.Dense(2, name="a"), tl.Dropout(0.5, mode=other), name="first"),
        tl.Serial(tl.Dense(2, name="b"), tl.Dropout(0.5, mode=mode), name="second"),
    )
    edited = tl.replace(model, "second/b", lambda dense: [dense, tl.Dropout(0.5)])
    assert tl.layer_at(edited, "second/b/dropout_0").mode == mode


def test_a_model_of_trained_parts_keeps_their_weights():
    x = np.ones((1, 3), np.float32)
    (part := tl.Serial(tl.Dense(2, name="a"), tl.Dense(2, name="b"))).init(signature(x))
    edited = tl.replace(tl.Serial(part, tl.Negate()), "a", lambda _: tl.Dense(2))
    np.testing.assert_allclose(edited(x), -part(x))


def test_a_tied_output_layer_looks_up_each_token_alone():
    embedding, tokens = tl.Embedding(5, 2, name="table"), np.int32([[1, 2, 3]])
    (model := tl.Serial(embedding, tl.Unembedding(embedding))).init(signature(tokens))
    edited = tl.replace(model, "table", lambda it: [it, tl.Fn("Cumulate", lambda x: x.cumsum(axis=1))])
    table = np.asarray(embedding.weights)
    np.testing.assert_allclose(edited(tokens), table[tokens].cumsum(axis=1) @ table.T, atol=1e-6)
