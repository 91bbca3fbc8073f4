import gzip
import random
import tracemalloc

import pytest

from laminax.data.text_files import open_text
from laminax.errors import DataError

TEXT = "café „groß“ 5 €\nsecond line\n\nlast"
FILLER = b"plain ascii line\n" * 40_000


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "a.txt").write_bytes(content)
        with open_text(tmp_path / "a.txt") as file:
            return file.read()

    return read


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_every_encoding_and_line_end_reads_as_the_clean_file(read, encoding):
    for line_end in ["\n", "\r\n", "\r"]:
        content = TEXT.replace("\n", line_end).encode(encoding)
        assert read(content) == read(gzip.compress(content)) == TEXT


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["一个很好的电影，我非常喜欢\n" * 3, "очень хороший фильм\n" * 3])  # noqa: RUF001
def test_unmarked_utf16_needs_no_latin_letters(read, text, encoding):
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("text", ["id,text\n1,café\0\n", "id,text\n12,café\0\n"])
def test_a_stray_zero_does_not_make_a_file_utf16(read, text):
    assert read(text.encode()) == read(text.encode("cp1252")) == text


def test_an_empty_file_is_empty_text(read):
    assert read(b"") == read(b"\xef\xbb\xbf") == read(gzip.compress(b"")) == ""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_characters_and_line_ends_survive_chunk_boundaries(read, encoding):
    assert read(("€😀\r\n" * 100_000).encode(encoding)) == "€😀\n" * 100_000


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(read, encoding):
    assert read(FILLER + "café".encode(encoding)) == FILLER.decode() + "café"


@pytest.mark.parametrize("first, second", [("utf-8", "cp1252"), ("cp1252", "utf-8")])
@pytest.mark.parametrize("filler, line", [(b"", 2), (FILLER, 40_002)], ids=["near", "far"])
def test_mixed_encodings_are_refused_with_the_line(read, first, second, filler, line):
    with pytest.raises(DataError, match=rf"a\.txt, line {line}: .*UTF-8"):
        read("café\n".encode(first) + filler + "thé\n".encode(second))


@pytest.mark.parametrize(
    "content, message",
    [
        (random.Random(0).randbytes(5000), "binary"),
        (b"PK\x03\x04abc", "zip archive"),
        (b"one line of plain text\n" * 9 + "two".encode("utf-16-le"), "line 10: zero bytes"),
        ("un café très naïf\n".encode("mac_roman"), "Save it as UTF-8"),
        (gzip.compress(FILLER)[:-20], "damaged gzip"),
        (gzip.compress(b"abc")[:-8] + bytes(8), "damaged gzip"),
        ("очень хороший фильм\n".encode("cp1251"), "Save it as UTF-8"),
        ("é and €".encode()[:-1], "UTF-8 up to here"),
    ],
    ids=["random", "zip", "appended utf-16", "mac", "cut gzip", "checksum", "cyrillic", "cut character"],
)
def test_what_is_not_text_is_refused(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


@pytest.mark.parametrize("name, message", [("absent.txt", "does not exist"), (".", "is a folder")])
def test_a_path_that_is_no_file_is_refused(tmp_path, name, message):
    with pytest.raises(DataError, match=message), open_text(tmp_path / name):
        pass


def test_memory_stays_far_below_the_size_of_the_text(tmp_path):
    (tmp_path / "big.gz").write_bytes(gzip.compress(b"x" * 9999 + b"\n") * 2000)
    tracemalloc.start()
    with open_text(tmp_path / "big.gz") as file:
        assert sum(map(len, file)) == 20_000_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4_000_000
