import gc
import itertools
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from laminax import layers as tl
from laminax import models
from laminax.errors import ConfigError, DataError, LayerError
from laminax.supervised.decoding import autoregressive_sample as sample
from laminax.supervised.decoding import autoregressive_sample_stream as stream
from laminax.supervised.decoding import beam_search
from laminax.supervised.decoding.traits import ModelTraits
from tests.supervised.decoding.helpers import TOKENS, FullPass, bigram, randomized

ODDS = np.array([0.05, 0.4, 0.1, 0.3, 0.15])
INDEPENDENT = bigram(np.tile(np.log(ODDS), (5, 1)))
COUNTING = bigram(50 * np.roll(np.eye(5), 1, axis=1))  # After each id comes the next, and after 4 comes 0.
PROMPTS = [[3, 9, 4, 10, 2], []]


@pytest.fixture(scope="module")
def lm():
    return randomized(models.TransformerLM(11, d_model=8, d_ff=8, n_layers=1, n_heads=2, max_len=16))


@pytest.mark.parametrize(
    ("settings", "odds"),
    [
        ({}, ODDS),
        ({"temperature": 0.5}, ODDS**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-30}, [0, 1, 0, 0, 0]),
        ({"top_k": 1}, [0, 1, 0, 0, 0]),
        ({"top_k": 3}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_k": 10**12, "top_p": 1}, ODDS),
        ({"top_p": 0.69}, [0, 0.4, 0, 0.3, 0]),
        ({"top_p": 0.71}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_p": 1e-60}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 0.4, 0, 0.3, 0]),  # 0.7 of the 0.85 that top_k leaves.
        ({"temperature": 0.5, "top_p": 0.8}, [0, 0.16, 0, 0.09, 0]),  # 0.25 of 0.285.
    ],
)
def test_sampled_frequencies_match_the_truncated_distribution(settings, odds):
    drawn = sample(INDEPENDENT, batch_size=200, eos_id=None, max_length=100, seed=0, **settings)
    frequencies, expected = np.bincount(drawn.ravel(), minlength=5) / drawn.size, odds / np.sum(odds)
    assert (np.abs(frequencies - expected) <= 4 * np.sqrt(expected * (1 - expected) / drawn.size)).all()


def test_a_seed_repeats_and_no_seed_does_not():
    def draw(seed):
        return sample(INDEPENDENT, batch_size=200, eos_id=None, seed=seed)

    assert (draw(7) == draw(7)).all()
    for other in (draw(8), draw(7 + 2**32), draw(7)[::-1], np.roll(draw(7), 1, axis=1)):
        assert (draw(7) == other).mean() == pytest.approx((ODDS**2).sum(), abs=0.03)  # As often as by chance.
    assert (draw(None) != draw(None)).any()


def test_it_stops_when_every_row_has_ended():
    assert sample(COUNTING, [[2], [0]], eos_id=3).tolist() == [[3, 4, 0], [1, 2, 3]]
    assert sample(COUNTING, [[2], [0]], eos_id=3, pad_id=9).tolist() == [[3, 9, 9], [1, 2, 3]]
    assert sample(COUNTING, [[2], [0]], max_length=0).shape == (2, 0)


def test_an_empty_prompt_starts_from_the_start_id():
    assert sample(COUNTING, batch_size=2, start_id=3).tolist() == [[4, 0, 1]] * 2
    assert sample(COUNTING, [[], [4]], start_id=3).tolist() == [[4, 0, 1], [0, 1, 2]]


def test_greedy_tokens_are_the_full_passs_and_the_model_is_left_as_it_was(lm):
    expected = [FullPass(lm).greedy(prompt, 11) for prompt in PROMPTS]
    for _ in range(2):
        assert sample(lm, PROMPTS, temperature=0, eos_id=None, max_length=11).tolist() == expected
    assert jax.tree.leaves(lm.state) == []


def test_the_stream_gives_the_same_draws_and_refuses_to_pass_the_last_position(lm):
    steps = stream(lm, PROMPTS, temperature=2, seed=3)
    streamed = np.stack(list(itertools.islice(steps, 11)), axis=1)
    assert (
        streamed.tolist() == sample(lm, PROMPTS, temperature=2, seed=3, eos_id=None, max_length=11).tolist()
    )
    with pytest.raises(ConfigError, match="need 17 positions, but the model has 16"):
        next(steps)


def test_a_window_drops_its_oldest_quarter_when_it_is_full(lm):
    full_pass, text = FullPass(lm), [1, 2, 3, 4, 5, 6, 7, 8, 9, 10] * 2
    drawn = np.array(list(stream(lm, [text, text], temperature=0, max_length=12, window=99)))[:, 0]
    for _ in range(3):
        text = text + full_pass.greedy(text[-12:], 4)
    assert drawn.tolist() == text[20:]


def test_the_caches_grow_when_a_model_has_no_last_position():
    assert sample(COUNTING, eos_id=None, max_length=1030).tolist() == [[1, 2, 3, 4, 0] * 206]


def test_new_settings_weights_and_nearby_lengths_need_no_new_program():
    n_traces = []

    class Counted(tl.Embedding):
        decodes_by_full_passes = False

        def forward(self, ids):
            n_traces.append(1)
            return super().forward(ids)

    Counted.__module__ = tl.Embedding.__module__  # So that it is spared the trial that a user's layer gets.
    model = Counted(5, 5)
    model.weights = np.float32(50 * np.eye(5))
    assert sample(model, [[1, 2]], max_length=3).tolist() == [[2, 2, 2]]
    n_traces.clear()
    model.weights = np.float32(50 * np.eye(5)[::-1])
    drawn = sample(model, [[1] * 9], temperature=0.5, top_k=2, top_p=0.9, seed=1, eos_id=4, max_length=4)
    assert (drawn.tolist(), n_traces) == ([[3, 1, 3, 1]], [])

    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None, "its programs do not keep it alive"


class Echo(tl.Layer):
    """Adds the vector from two positions back, through a gate that starts shut. It keeps no cache."""

    def init_weights_and_state(self, input_signature):
        self.weights = np.float32(0)

    def forward(self, x):
        return x + self.weights * jnp.pad(x, [(0, 0), (2, 0), (0, 0)])[:, : x.shape[1]]


def test_a_users_layer_that_mixes_positions_is_decoded_by_full_passes(caplog):
    echo = Echo()
    model = tl.Serial(tl.ShiftRight(), tl.Embedding(11, 11), echo)
    model.init(TOKENS, np.zeros(2, np.uint32))
    sample(model, PROMPTS, max_length=1)
    assert "decoded by full passes" in caplog.text, "although its gate hides it so far"

    echo.weights = np.float32(3)
    expected = [FullPass(model).greedy(prompt, 8) for prompt in PROMPTS]
    assert sample(model, PROMPTS, temperature=0, eos_id=None, max_length=8).tolist() == expected
    assert len(caplog.records) == 1


def test_a_users_function_of_each_position_keeps_the_caches_and_its_state(caplog):
    class Offset(tl.Layer):
        def forward(self, x):
            return x + self.state

    offset = Offset()
    offset.state = np.float32([0, 0, 100, 0, 0])
    model = tl.Serial(COUNTING, offset, tl.Fn("Double", lambda x: 2 * x))
    for _ in range(2):
        assert sample(model, max_length=2).tolist() == [[2, 2]]
    assert not caplog.records


@pytest.mark.slow
def test_a_model_built_to_predict_can_be_fed_by_hand(lm):
    model = models.TransformerLM(11, d_model=8, d_ff=8, n_layers=1, n_heads=2, max_len=16, mode="predict")
    model.weights = lm.weights
    fed, full_pass = tl.Accelerate(model), FullPass(lm)
    for n_fed, token in enumerate([0, 3, 9, 4], start=1):
        logits = np.float64(fed(np.int32([[token]])))[0, 0]
        expected = full_pass.after([3, 9, 4][: n_fed - 1], [])
        np.testing.assert_allclose(logits - np.logaddexp.reduce(logits), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"temperature": -1}, ConfigError, "temperature .* got -1"),
        ({"temperature": np.nan}, ConfigError, "temperature .* got nan"),
        ({"top_k": 0}, ConfigError, "top_k .* at least 1, got 0"),
        ({"top_k": 0.9}, ConfigError, "top_k .* got 0.9"),
        ({"top_p": 0}, ConfigError, "top_p .* got 0"),
        ({"top_p": 1.5}, ConfigError, "top_p .* got 1.5"),
        ({"seed": -1}, ConfigError, "seed .* got -1"),
        ({"max_length": -1}, ConfigError, "max_length .* got -1"),
        ({"max_length": 14}, ConfigError, "3 tokens and 14 new ones need 17 positions, but the model has 16"),
        ({"batch_size": 3}, ConfigError, "batch_size is 3, but the inputs have 2 rows"),
        ({"start_id": 11}, DataError, "start_id has token id 11"),
        ({"inputs": [[1], [2, 11]]}, DataError, "Row 1 .* token id 11, but the model's ids run from 0 to 10"),
        ({"inputs": [[-1]]}, DataError, "token id -1"),
        ({"inputs": [[2**32]]}, DataError, "token id 4294967296"),
        ({"inputs": [[1.5]]}, DataError, "integer token ids, got float64"),
        ({"inputs": np.array([1, 2])}, DataError, r"rows of token ids.*shape \(2,\)"),
        ({"inputs": "text"}, DataError, "rows of token ids"),
        ({"inputs": []}, DataError, "rows of token ids"),
    ],
)
@pytest.mark.parametrize("decode", [sample, stream])
def test_bad_input_is_refused_at_once_with_its_values(lm, decode, settings, error, message):
    with pytest.raises(error, match=message):
        decode(lm, **{"inputs": [[1, 2, 3], [4]], "max_length": 2} | settings)


def test_a_source_must_be_there_and_fit():
    model = models.Transformer(11, d_model=8, n_encoder_layers=0, n_decoder_layers=0, max_len=16)
    for inputs, message in [(None, "needs inputs"), ([[2], []], "Row 1 .* empty"), ([[2] * 17], "17 .* 16")]:
        with pytest.raises(ValueError, match=message):
            sample(model, inputs, max_length=2)


def test_a_model_that_cannot_decode_says_why():
    with pytest.raises(LayerError, match="has no weights yet"):
        sample(tl.Serial(tl.Embedding(5, 5)))
    with pytest.raises(LayerError, match=r"logits \[batch, length, vocab_size\].*gives float32\[\d, 5\]"):
        sample(tl.Serial(COUNTING, tl.Mean(axis=1)))
    for decode in (sample, beam_search):
        with pytest.raises(LayerError, match="NaN"):
            decode(bigram(np.full((2, 2), np.nan)))


@pytest.mark.parametrize(
    ("file", "build", "inputs", "max_length", "expected"),
    [
        (
            "transformerlm_copy",
            lambda: models.TransformerLM(13, 64, 128, 2, 2, 256, mode="predict"),
            [0, 3, 7, 5, 3, 2, 4, 0],
            6,
            [3, 7, 5, 3, 2, 4],
        ),
        (
            "transformer_copy",
            lambda: models.Transformer(13, None, 64, 128, 2, 2, 2, 256, mode="predict"),
            [3, 7, 5, 3, 2, 4, 1, 8],
            100,
            [3, 7, 5, 3, 2, 4, 1],
        ),
    ],
)
@pytest.mark.slow
def test_traxs_copy_models_copy(shared_data, file, build, inputs, max_length, expected):
    model = build()
    model.init_from_file(shared_data / "trax_checkpoints" / f"{file}.pkl.gz", weights_only=True)
    assert sample(model, np.array([inputs]), temperature=0, max_length=max_length).tolist() == [expected]
    assert beam_search(model, np.array([inputs]), max_length=max_length)[0][0].tolist() == [expected]


@pytest.mark.parametrize(
    "layer",
    [
        tl.Conv1d(5, 2, padding=[(1, 0)]),
        tl.MaxPool((2,), padding=[(1, 0)]),
        tl.Bidirectional(tl.GRU(5)),
        tl.Fn("RunningSum", lambda x: x.cumsum(axis=1)),
        tl.ShiftRight(),
    ],
    ids=lambda layer: layer.name,
)
def test_any_layer_that_can_look_back_without_a_cache_calls_for_the_trial(layer):
    assert not ModelTraits.of(tl.Serial(COUNTING, tl.CausalConv(5), tl.Relu())).needs_check
    assert ModelTraits.of(tl.Serial(COUNTING, layer)).needs_check
