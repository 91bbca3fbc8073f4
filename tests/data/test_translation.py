import itertools
from collections import Counter

import numpy as np
import pytest

from laminax import data
from laminax.errors import ConfigError, DataError

PAIRS = [(f"{i} " + "grün " * (i % 13) + "ja", f"{i} " + "green " * (i % 11) + "yes") for i in range(200)]


@pytest.fixture
def write(tmp_path):
    def write(pairs, name="train", encoding="utf-8", newline="\n"):
        paths = [tmp_path / f"{name}.de", tmp_path / f"{name}.en"]
        for path, lines in zip(paths, zip(*pairs, strict=True), strict=True):
            path.write_text("".join(f"{line}\n" for line in lines), encoding, newline=newline)
        return paths

    return write


def load(*paths, **options):
    return data.parallel_text_inputs(*paths, vocab_size=300, batch_size=8, **options)


def sentences(inputs, batches):
    for sources, targets, weights in batches:
        assert sources.shape == targets.shape == weights.shape
        assert len(sources) == 8
        np.testing.assert_array_equal(weights, targets != 0)
        assert sources[:, 0].all()
        for source, target in zip(sources[weights[:, 0] > 0], targets[weights[:, 0] > 0], strict=True):
            assert np.trim_zeros(source)[-1] == np.trim_zeros(target)[-1] == 1
            yield inputs.tokenizer.decode(source), inputs.tokenizer.decode(target)


def test_each_pair_is_either_held_out_or_seen_once_an_epoch(write):
    inputs = load(write(PAIRS))
    assert sorted(sentences(inputs, inputs.eval_stream(1))) == sorted(inputs.eval_pairs)
    assert len(inputs.eval_pairs) == 10
    stream = sentences(inputs, inputs.train_stream(1))
    first, second = (list(itertools.islice(stream, 190)) for _ in range(2))
    assert first != second
    assert sorted(first + inputs.eval_pairs) == sorted(second + inputs.eval_pairs) == sorted(PAIRS)


def test_training_resumes_in_a_later_epoch(write):
    stream, fresh = (load(write(PAIRS)).train_stream(1) for _ in range(2))
    list(itertools.islice(stream, 40))
    fresh.set_state(stream.get_state())
    for _ in range(30):
        np.testing.assert_array_equal(next(fresh), next(stream))


def test_long_pairs_are_reported_and_stay_in_the_text_for_bleu(write, caplog):
    pairs = [("a", "b"), ("a", "b" * 9), ("a" * 10, "b")]
    inputs = load(write(pairs), write(pairs, "dev"), max_length=10, tokenizer=data.ByteTokenizer())
    assert "1 of 3 training pairs are longer than max_length (10 tokens; the longest has 11)" in caplog.text
    assert "1 of 3 evaluation pairs" in caplog.text
    assert inputs.eval_pairs == pairs
    assert sum(weights.sum() for _, _, weights in inputs.eval_stream(1)) == 2 + 10


def test_windows_files_and_empty_last_lines_read_as_clean_ones(write):
    pairs = [("grün\u2028x", "green"), ("ja", "yes")]
    paths = write(pairs, encoding="utf-16", newline="\r\n")
    paths[1].write_text("green\nyes\n\n\n")
    assert load(paths, paths).eval_pairs == pairs


def test_a_line_that_is_empty_on_one_side_is_reported(write, caplog):
    load(write([("a", "b"), ("", "c"), ("d", "e")]))
    assert "1 lines are empty in one file only, first line 2" in caplog.text


def test_bad_files_are_refused_with_the_numbers(write):
    with pytest.raises(DataError, match=r"train\.de has 200 lines but .*short\.en has 199"):
        load([write(PAIRS)[0], write(PAIRS[1:], "short")[1]])
    with pytest.raises(DataError, match="190 of 190 training pairs"):
        load(write(PAIRS), max_length=1)
    with pytest.raises(DataError, match="hold no text"):
        load(write([("", "")]))
    with pytest.raises(DataError, match="only 1 pair"):
        load(write(PAIRS[:1]))
    with pytest.raises(ConfigError, match=r"two files, \[source, target\], got 'ab'"):
        load("ab")


def test_multi30k_takes_few_shapes_and_little_padding(shared_data):
    paths = [shared_data / "multi30k" / f"train.{language}.gz" for language in ("de", "en")]
    inputs = data.parallel_text_inputs(paths)
    batches = list(itertools.islice(inputs.train_stream(1), 440))
    assert len(Counter(source.shape for source, _, _ in batches)) in (4, 5)
    assert sum(weights.sum() for _, _, weights in batches) > 0.75 * sum(batch[2].size for batch in batches)


def test_a_given_encoding_is_used_for_every_file(write):
    inputs = load(write(PAIRS, encoding="cp500"), write(PAIRS[:3], "val", "cp500"), encoding="cp500")
    assert inputs.eval_pairs == PAIRS[:3]
