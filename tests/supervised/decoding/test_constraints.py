"""A model's own `Generation`, on models whose next token can be read off a table."""

import numpy as np
import pytest

from laminax import layers as tl
from laminax.errors import ConfigError
from laminax.supervised.decoding import autoregressive_sample, autoregressive_sample_stream, beam_search

COUNTING = 50 * np.roll(np.eye(5), 1, axis=1)  # 0, 1, 2, 3, 4, 0, ...
RANKED = np.tile([4.0, 3.0, 1.9, -1.0, -1.5], (5, 1))  # Whatever came before.


def declaring(logits, **rules):
    model = tl.Serial(tl.Embedding(*np.shape(logits)))
    model.weights = (np.float32(logits),)
    model.traits = tl.Traits("none", generation=tl.Generation(**rules))
    return model


def greedy(model, prompts, **settings):
    return autoregressive_sample(model, prompts, temperature=0, **settings).tolist()


def test_a_models_own_ends_replace_the_default_but_not_an_id_that_is_given():
    model = declaring(COUNTING, end_ids=(3, 4), start_id=2)
    assert greedy(model, [[0], [3]], pad_id=9) == [[1, 2, 3], [4, 9, 9]]
    assert greedy(model, [[0]], eos_id=1) == [[1]]
    assert greedy(model, [[0]], eos_id=[4, 2]) == [[1, 2]]
    assert (greedy(model, None), greedy(model, None, start_id=0)) == ([[3]], [[1, 2, 3]])
    assert beam_search(model, [[0]], max_length=8)[0][0].tolist() == [[1, 2, 3]]


def test_a_model_that_declares_no_end_goes_on_to_its_own_length():
    model = declaring(COUNTING, max_length=6)
    assert (greedy(model, [[4, 0]]), greedy(model, [[0]], max_length=2)) == ([[1, 2, 3, 4]], [[1, 2]])
    assert len(list(autoregressive_sample_stream(model, [[0]]))) == 5
    with pytest.raises(ConfigError, match="max_length of 6, which counts the prompt's 6 tokens"):
        greedy(model, [[0] * 6])


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"repetition_penalty": 2.5}, [[1, 2, 0, 0, 0], [0, 2, 0, 0, 0]]),
        ({"suppress_tokens": (0, 77), "begin_suppress_tokens": (1,)}, [[2, 1, 1, 1, 1]] * 2),
        ({"no_repeat_ngram_size": 2}, [[0, 1, 0, 2, 0], [0, 0, 1, 2, 0]]),
        ({"end_ids": (0,), "min_length": 4}, [[1, 1, 1, 0], [1, 1, 0, 0]]),
    ],
)
def test_penalties_and_bans_count_each_rows_own_prompt(rules, expected):
    assert greedy(declaring(RANKED, **rules), [[0], [1, 1]], max_length=5) == expected


def test_each_beam_has_its_own_history():
    model = declaring(RANKED, no_repeat_ngram_size=1, num_beams=6)
    found = beam_search(model, [[4]], max_length=3)
    assert sorted(sorted(tokens[0].tolist()) for tokens, _ in found) == [[0, 1, 2]] * 6


def test_a_models_way_of_sampling_is_only_the_default():
    model = declaring(RANKED, do_sample=False, top_k=2)

    def drawn(**settings):
        return set(autoregressive_sample(model, batch_size=50, max_length=8, seed=0, **settings).ravel())

    assert (drawn(), drawn(temperature=1.0), drawn(top_k=3)) == ({0}, {0, 1}, {0, 1, 2})
