import pickle
import tempfile
from pathlib import Path

import pytest

from laminax.errors import ConfigError, DataError
from laminax.models import pretrained_tokenizer
from tests.models.pretrained.samples import PIECES, write_bert

with tempfile.TemporaryDirectory() as folder:
    TOKENIZER = pretrained_tokenizer(write_bert(Path(folder, "bert")))


def spelt(ids, pieces=PIECES):
    return " ".join(pieces[id_] for id_ in ids)


def test_a_batch_of_pairs_is_laid_out_and_padded_as_bert_takes_it():
    ids, types, _ = TOKENIZER.encode_batch(["Café 中文", ""], ["plays", "[MASK]"])
    assert [spelt(row) for row in ids] == [
        "[CLS] cafe 中 文 [SEP] play ##s [SEP]",
        "[CLS] [SEP] [MASK] [SEP] [PAD] [PAD] [PAD] [PAD]",
    ]
    assert types.tolist() == [[0, 0, 0, 0, 0, 1, 1, 1], [0, 0, 1, 1, 0, 0, 0, 0]]


def test_offsets_and_words_point_into_the_text_as_it_was_given():
    text = " CAFÉS,\u200b中国  xa\x00ll work[MASK]"
    [encoding] = TOKENIZER.encode_each([text], align=True)
    assert spelt(encoding.ids) == "[CLS] cafe ##s , 中 [UNK] [UNK] work [MASK] [SEP]"
    expected = ["", "CAFÉ", "S", ",", "中", "国", "xa\x00ll", "work", "[MASK]", ""]
    assert [text[start:end] for start, end in encoding.offsets] == expected
    assert encoding.word_ids == [None, 0, 0, 1, 2, 3, 4, 5, 6, None]


def test_a_text_given_as_words_keeps_their_indices():
    [encoding] = TOKENIZER.encode_each([["Jack,", "\u200b", "plays"]], align=True)
    assert encoding.word_ids == [None, 0, 0, 2, 2, None]
    assert encoding.offsets[1:-1] == [(0, 4), (4, 5), (8, 12), (12, 13)]


@pytest.mark.parametrize(
    ("lengths", "kept"),
    [((2, 3), (2, 3)), ((9, 1), (4, 1)), ((1, 9), (1, 4)), ((9, 8), (3, 2)), ((8, 8), (2, 3))],
)
def test_a_pair_is_cut_from_its_longer_text(lengths, kept):
    [encoding] = TOKENIZER.encode_each(["all " * lengths[0]], ["no " * lengths[1]], max_length=8)
    assert spelt(encoding.ids) == f"[CLS] {'all ' * kept[0]}[SEP] {'no ' * kept[1]}[SEP]"
    assert encoding.is_truncated == (kept != lengths)


def test_texts_are_cut_to_the_models_positions_and_counted(caplog):
    assert TOKENIZER.encode_batch(["a " * 15, "a " * 14])[0].shape == (2, 16)
    assert "Cut 1 of 2 texts to 16 tokens" in caplog.text


@pytest.mark.parametrize(
    ("last_piece", "config", "expected"),
    [
        ("文", {}, "jack cafe"),
        ("Jack", {}, "Jack [UNK]"),
        ("Jack", {"do_lower_case": True}, "jack cafe"),
        ("文", {"do_lower_case": False}, "[UNK] [UNK]"),
        ("café", {"strip_accents": False}, "jack café"),
    ],
)
def test_casing_follows_the_config_or_else_the_vocabulary(tmp_path, last_piece, config, expected):
    pieces = [*PIECES[:-1], last_piece]
    tokenizer = pretrained_tokenizer(
        write_bert(tmp_path, pieces=pieces, files={"tokenizer_config.json": config})
    )
    assert spelt(tokenizer.encode("Jack café", add_special_tokens=False), pieces) == expected


def test_added_tokens_keep_their_ids(tmp_path):
    write_bert(tmp_path, vocab_size=20, files={"added_tokens.json": {"e-mail": 19, "jax": 18}})
    assert pretrained_tokenizer(tmp_path).encode("JAX e-mail") == [2, 18, 19, 3]


def test_a_tokenizer_can_be_pickled():
    assert pickle.loads(pickle.dumps(TOKENIZER)).encode_each(["plays"])[0].ids == [2, 9, 10, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["one text"], "got one string"),
        ([["a", None]], r"texts\[1\] is not text"),
        ([["a"], ["\ud800"]], r"pairs\[0\] is not valid Unicode"),
        ([["a", "b"], ["c"]], "2 texts and 1 pairs"),
        ([["a"], None, 2], "at least 3"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises((ConfigError, DataError), match=message):
        TOKENIZER.encode_batch(*arguments)
