import gzip
import itertools
import tracemalloc

import numpy as np
import pytest

from laminax import data
from laminax.errors import DataError

TEXT = "".join(f"Line {i}: the café's  open,\n\n  né {i * i}.\n" for i in range(60))


@pytest.fixture
def write(tmp_path):
    def write(content):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.txt"
        path.write_bytes(content)
        return path

    return write


def held_out(inputs):
    return [id_ for tokens, _, weights in inputs.eval_stream(1) for id_ in tokens[weights > 0].tolist()]


def first_batches(inputs):
    return [tokens.tolist() for tokens, _, _ in itertools.islice(inputs.train_stream(1), 5)]


@pytest.mark.parametrize("size", [10, 79, 80, 240, 251])
def test_evaluation_covers_each_held_out_byte_once_in_one_shape(write, size):
    content = (b"abcdefghijklmnopqrstuvw" * 11)[:size]
    inputs = data.text_inputs(write(content), context=4, batch_size=2)
    assert bytes(held_out(inputs)) == content[-(size // 10) :]
    for batch in [*inputs.eval_stream(1), next(inputs.train_stream(1))]:
        assert [(x.shape, x.dtype) for x in batch] == [((2, 4), t) for t in ("int32", "int32", "float32")]


def test_training_draws_every_window_before_the_held_out_tenth_and_no_other(write):
    inputs = data.text_inputs(write(b"abcdefghijklmnopqrst"), context=16, batch_size=20)
    windows = {bytes(row) for batch in first_batches(inputs) for row in batch}
    assert windows == {b"abcdefghijklmnop", b"bcdefghijklmnopq", b"cdefghijklmnopqr"}


def test_training_depends_on_the_seed_and_resumes():
    stream, fresh = (data.text_inputs().train_stream(n_devices) for n_devices in (1, 8))
    first = next(stream)[0]
    fresh.set_state(stream.get_state())
    second = next(fresh)[0]
    np.testing.assert_array_equal(second, next(stream)[0])
    assert first.tolist() != second.tolist()
    assert first.tolist() != first_batches(data.text_inputs(seed=1))[0]


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.encode("utf-16"),
        TEXT.encode("cp1252"),
        gzip.compress(TEXT.encode()),
    ],
    ids=["bom", "crlf", "cr", "utf-16", "windows-1252", "gzip"],
)
def test_other_encodings_give_the_batches_of_the_clean_file(write, content):
    clean, other = data.text_inputs(write(TEXT.encode())), data.text_inputs(write(content))
    assert (first_batches(other), held_out(other)) == (first_batches(clean), held_out(clean))


def test_missing_empty_and_short_files_are_refused_with_the_numbers(write, tmp_path):
    with pytest.raises(DataError, match="does not exist"):
        data.text_inputs(tmp_path / "absent.txt")
    with pytest.raises(DataError, match="is empty"):
        data.text_inputs(write(b""))
    with pytest.raises(DataError, match=r"only 70 bytes\. A context of 64 .* at least 71"):
        data.text_inputs(write(b"a" * 70))
    assert held_out(data.text_inputs(write(b"a" * 71))) == [97] * 7


def test_tokenizing_in_chunks_gives_the_ids_of_the_whole_text(write, monkeypatch):
    monkeypatch.setattr(data.text, "_CHUNK_CHARACTERS", 23)
    tokenizer = data.train_bpe([TEXT], 330)
    ids = tokenizer.encode(TEXT)
    n_held_out = len(ids) // 10
    inputs = data.text_inputs(
        write(TEXT.encode()), context=len(ids) - n_held_out, batch_size=1, tokenizer=tokenizer
    )
    assert first_batches(inputs)[0][0] + held_out(inputs) == ids
    assert inputs.tokenizer is tokenizer


@pytest.mark.slow
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_a_gigabyte_is_not_read_into_memory(tmp_path, line_end):
    path = tmp_path / "large.txt"
    with open(path, "wb") as file:
        file.writelines(itertools.repeat((b"x" * 99 + line_end) * 10_000, 1000))
    tracemalloc.start()
    try:
        tokens, _, _ = next(data.text_inputs(path, context=100).train_stream(1))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        path.unlink()
    assert (tokens == ord("\n")).sum(axis=1).tolist() == [1] * 12
    assert peak < 20e6


def test_a_given_encoding_gives_the_batches_of_the_clean_file(write):
    text = "Ærø er en ø\n" * 20
    given = data.text_inputs(write(text.encode("cp865")), encoding="cp865")
    assert bytes(held_out(given)) == text.encode()[-30:]


@pytest.mark.parametrize("replacement", [b"", b"z" * 100_000], ids=["emptied", "rewritten"])
@pytest.mark.parametrize("tokenizer", [None, data.ByteTokenizer()], ids=["bytes", "tokens"])
def test_changing_the_file_does_not_change_a_run(write, replacement, tokenizer):
    path = write(b"ab" * 50_000)
    inputs = data.text_inputs(path, tokenizer=tokenizer)
    path.write_bytes(replacement)
    assert np.unique(first_batches(inputs)).tolist() == [ord("a"), ord("b")]
    assert bytes(held_out(inputs)) == b"ab" * 5000
