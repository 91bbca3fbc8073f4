import copy
import json
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from laminax import data
from laminax.errors import ConfigError, DataError

TEXTS = ["the cat sat on the mat", "Größe: 12 cm, the cat's size", "猫 猫 sat"]


@pytest.fixture(scope="module")
def bpe():
    return data.train_bpe(TEXTS, 280)


def test_merges_are_those_of_recounting_after_each_one():
    rng = np.random.default_rng(0)
    words = [list(rng.choice(list("aab"), rng.integers(1, 12))) for _ in range(80)]
    tokenizer = data.train_bpe(["".join(word) for word in words], 258 + 30)
    merges = json.loads(tokenizer.definition)["model"]["merges"]
    assert len(merges) >= 30
    for merge in merges:
        counts = Counter(pair for word in words for pair in pairwise(word))
        assert tuple(merge) == min(counts, key=lambda pair: (-counts[pair], pair))
        for word in words:
            for at in range(len(word)):
                if word[at : at + 2] == merge:
                    word[at : at + 2] = ["".join(merge)]


def test_training_ignores_the_order_of_texts(bpe):
    assert data.train_bpe(reversed(TEXTS), 280).definition == bpe.definition


@pytest.mark.parametrize("size", [258, 280, 1000])
def test_the_vocabulary_has_the_size_asked_for(size):
    assert data.train_bpe(TEXTS, size).vocab_size == size


def test_any_text_comes_back_whole_and_never_uses_the_reserved_ids(bpe):
    rng = np.random.default_rng(0)
    parts = [*map(chr, range(256)), *["<pad>", "</s>", "😀", "猫", "\ufffd", "  ", " the", "e\u0301"] * 20]
    for _ in range(100):
        text = "".join(parts[i] for i in rng.integers(len(parts), size=rng.integers(12)))
        ids = bpe.encode(text)
        assert not {0, 1} & set(ids)
        assert bpe.decode(np.array([0, *ids, 1, 0])) == "".join(bpe.decode_stream([*ids, 1])) == text
    assert (bpe.token_id("<pad>"), bpe.token_id("</s>"), bpe.token_id("absent")) == (0, 1, None)


def test_a_split_character_streams_whole_and_at_once(bpe):
    for tokenizer in (bpe, data.ByteTokenizer()):
        ids = iter(tokenizer.encode("😀!"))
        assert next(tokenizer.decode_stream(ids)) == "😀"
        assert len(list(ids)) == 1
        assert list(tokenizer.decode_stream(tokenizer.encode("😀")[:2])) == ["\ufffd"]


def test_word_pieces_stream_with_their_spaces_and_are_never_truncated():
    vocab = {"[UNK]": 0, "a": 1, "cat": 2, "##s": 3}
    model = {"vocab": vocab, "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    definition = {
        "version": "1.0",
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {"type": "WordPiece", "max_input_chars_per_word": 100, **model},
    }
    tokenizer = data.Tokenizer(json.dumps(definition))
    assert tokenizer.encode("a cats a") == [1, 2, 3, 1]
    assert list(tokenizer.decode_stream([1, 2, 3, 1])) == ["a", " cat", "s", " a"]


def test_a_saved_or_copied_tokenizer_gives_the_same_ids(bpe, tmp_path):
    bpe.save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["tokenizer.json"]
    for other in (data.Tokenizer.from_folder(tmp_path), copy.deepcopy(bpe)):
        assert other.encode(TEXTS[1]) == bpe.encode(TEXTS[1])


@pytest.mark.parametrize("content", [None, "", "[1]", '{"model": 3}', '{"version": "1.0", "mod'])
def test_a_bad_file_is_refused_by_name(tmp_path, content):
    if content is not None:
        (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(DataError, match=r"tokenizer\.json (does not exist|is not a valid)"):
        data.Tokenizer.from_folder(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": {"type": "WordLevel", "vocab": {"a": 2**21}, "unk_token": "a"}}, "an id of 2097152"),
        ({"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAEAAAAA"}}, "cut short"),
        ({"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "?"}}, "cannot encode 'b'"),
        ({"decoder": {"type": "Strip", "content": "a", "start": 5, "stop": 5}}, "cannot decode"),
    ],
)
def test_what_would_crash_the_library_is_refused(change, message):
    model = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
    with pytest.raises(DataError, match=message):
        tokenizer = data.Tokenizer(json.dumps({"version": "1.0", "model": model} | change))
        tokenizer.decode(tokenizer.encode("b"))


def test_dropout_is_switched_off(bpe):
    definition = json.loads(bpe.definition)
    definition["model"]["dropout"] = 1.0
    assert data.Tokenizer(json.dumps(definition)).encode("the") == [bpe.token_id("the")]


def test_half_an_emoji_is_refused(bpe):
    for tokenizer in (bpe, data.ByteTokenizer()):
        with pytest.raises(DataError, match=r"cannot encode 'a\\ud83d'"):
            tokenizer.encode("a\ud83d")


def test_impossible_requests_are_refused(bpe):
    with pytest.raises(DataError, match=r"id 280 .* 0 to 279"):
        bpe.decode([280])
    with pytest.raises(ConfigError, match="at least 258, got 100"):
        data.train_bpe(TEXTS, 100)
    with pytest.raises(DataError, match="no text"):
        data.train_bpe([""], 300)
