import itertools

import numpy as np
import pytest

from laminax import data
from laminax.errors import DataError

PAIR = [[101, 5, 6, 102, 7, 102], [0, 0, 0, 0, 1, 1], [0, 0, 0, 0, 1, 1]]
SINGLE = [[101, 5, 6, 102], [0, 0, 0, 0], [0, 0, 0, 0]]
ROW = np.array([101, *range(200, 218), 102, 0, 0])


@pytest.mark.parametrize(
    ("double", "labeled", "example", "expected"),
    [
        (True, True, ([5, 6], [7], 3), [*PAIR, 3, 1]),
        (True, False, ([5, 6], [7]), PAIR),
        (False, True, ([5, 6], 3), [*SINGLE, 3, 1]),
        (False, False, ([5, 6],), SINGLE),
    ],
)
def test_inputs_are_laid_out_as_in_trax(double, labeled, example, expected):
    (parts,) = data.CreateBertInputs(double, labeled)([example])
    assert [np.asarray(part).tolist() for part in parts] == expected


def test_a_missing_sentence_is_refused():
    with pytest.raises(DataError, match="needs 2 arrays of ids and a label"):
        next(data.CreateBertInputs()([([5], 1)]))


def test_masking_follows_the_papers_shares_and_leaves_its_input_alone():
    row = ROW.copy()
    masked, kept, ids, weights = next(data.Batch(1000)(data.mask_random_tokens([(row, 9)] * 1000)))
    chosen = weights > 0
    assert (row == ROW).all() and (ids == ROW).all() and (kept == 9).all()
    assert (chosen.sum(axis=1) == 3).all()
    np.testing.assert_allclose(weights.sum(axis=1), 1, rtol=1e-6)
    np.testing.assert_array_equal(chosen.any(axis=0), ROW >= 200)
    np.testing.assert_array_equal(masked[~chosen], ids[~chosen])
    shares = [(masked == 103)[chosen].mean(), (masked >= 999)[chosen].mean(), (masked == ids)[chosen].mean()]
    np.testing.assert_allclose(shares, [0.8, 0.1, 0.1], atol=0.025)


def test_masking_resumes():
    pipeline = data.Serial(data.Examples([(ROW,)], repeat=True), data.mask_random_tokens)
    stream, fresh = pipeline(), pipeline()
    next(stream)
    fresh.set_state(stream.get_state())
    np.testing.assert_array_equal(list(itertools.islice(fresh, 5)), list(itertools.islice(stream, 5)))
