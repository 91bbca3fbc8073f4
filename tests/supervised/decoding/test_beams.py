import itertools

import numpy as np
import pytest

from laminax.errors import ConfigError
from laminax.supervised.decoding import beam_search
from tests.supervised.decoding.helpers import bigram

END, LENGTH, FIRSTS = 1, 4, [0, 2, 3]
MODEL = bigram(np.zeros((4, 4)))


def chain(seed):
    """Gives the model new weights, and returns its log-probability of each id after each."""
    logits = np.random.default_rng(seed).normal(0, 1.5, (4, 4))
    MODEL.weights = (), np.float32(logits)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def search(**settings):
    """For each row, its hypotheses as (tokens, log-probability)."""
    found = beam_search(
        MODEL, [[first] for first in FIRSTS], **{"max_length": LENGTH, "pad_id": -1} | settings
    )
    return [
        [(tokens[row][tokens[row] >= 0].tolist(), log_probs[row]) for tokens, log_probs in found]
        for row in range(len(FIRSTS))
    ]


def every_sequence():
    for length in range(1, LENGTH + 1):
        for tokens in itertools.product(range(4), repeat=length):
            if END not in tokens[:-1] and (tokens[-1] == END or length == LENGTH):
                yield list(tokens)


@pytest.mark.parametrize("length_penalty", [0, 0.6, 1, 2, -1])
def test_a_wide_beam_finds_what_exhaustive_search_finds(length_penalty):
    for seed in range(5):
        log_probs = chain(seed)
        whole = search(n_beams=128, length_penalty=length_penalty)
        early = search(n_beams=128, length_penalty=length_penalty, n_best=2)
        for first, found, best_two in zip(FIRSTS, whole, early, strict=True):
            exact = {tuple(it): log_probs[[first, *it[:-1]], it].sum() for it in every_sequence()}
            assert {tuple(tokens): total for tokens, total in found} == pytest.approx(exact, abs=1e-5)
            scores = [exact[tuple(tokens)] / len(tokens) ** length_penalty for tokens, _ in found]
            assert scores == pytest.approx(sorted(scores, reverse=True), abs=1e-5)
            assert best_two == found[:2]


@pytest.mark.parametrize("length_penalty", [0, 1, 3])
def test_one_beam_is_greedy(length_penalty):
    for seed in range(20):
        log_probs = chain(seed)
        found = search(n_beams=1, length_penalty=length_penalty)
        for first, [(tokens, _)] in zip(FIRSTS, found, strict=True):
            greedy = [first]
            while len(greedy) <= LENGTH and END not in greedy[1:]:
                greedy.append(int(log_probs[greedy[-1]].argmax()))
            assert tokens == greedy[1:]


def test_two_beams_see_past_a_greedy_first_step():
    odds = [[0, 0, 0.6, 0.4], [0.25] * 4, [0.3, 0.4, 0.15, 0.15], [0, 1, 0, 0]]
    with np.errstate(divide="ignore"):
        (best, best_score), (second, second_score) = beam_search(bigram(np.log(odds)), max_length=9)
    assert (best.tolist(), second.tolist()) == ([[3, 1]], [[2, 1]])
    np.testing.assert_allclose(np.exp([best_score, second_score]), [[0.4], [0.24]], rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_beams": 0}, "n_beams .* got 0"),
        ({"n_best": 3}, "at most n_beams, got 3 and 2"),
        ({"max_length": 0}, "max_length .* got 0"),
        ({"length_penalty": np.inf}, "length_penalty .* got inf"),
        ({"eos_id": "end"}, "eos_id .* got 'end'"),
    ],
)
def test_impossible_settings_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        beam_search(MODEL, **settings)
