"""Opens a text file, however it was saved, as if it were plain UTF-8 with Unix line ends."""

import codecs
import functools
import io
import itertools
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from laminax.arguments import PathLike
from laminax.data.input_files import CHUNK_BYTES, open_bytes
from laminax.errors import DataError

_SAVE_AS_UTF8 = "Save it as UTF-8."

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_UTF16 = ("utf-16-le", "utf-16-be")
_BINARY_KINDS = {
    rb"PK\x03\x04": "a zip archive or a workbook",
    rb"\xd0\xcf\x11\xe0": "an old or password-protected Office file",
    rb"%PDF-\d": "a PDF file",
    rb"PAR1\x15": "a Parquet file",
    rb"BZh\d1AY&SY": "a bzip2 archive",
    rb"\xfd7zXZ": "an xz archive",
    rb"\x28\xb5\x2f\xfd": "a Zstandard archive",
}
_CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1e]")
# Windows-1252 text can be valid UTF-8 by chance (a German word that ends in ß, then a closing quote), so
# only these count as evidence: Latin letters, punctuation, emoji, and two characters in a row.
_SURELY_UTF8 = re.compile(
    rb"[\xc2\xc3\xc5][\x80-\xbf]|\xe2[\x80-\x9e][\x80-\xbf]|\xf0\x9f[\x80-\xbf]{2}"
    rb"|(?:[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}){2}"
)
_ZEROS = re.compile(rb"\x00.?\x00")  # Exports leave a lone one after a text, which is harmless.
_ASCII = bytes(range(128))
_FOREIGN_WORD = re.compile(rb"([\x80-\xff])(?!\1)[\x80-\xff]{3,}")
# Accented letters of Mac Roman and DOS that Windows-1252 shows as capitals or symbols inside a word.
_MAC_OR_DOS_LETTER = re.compile(rb"[a-z](?:[\x83\x87\x88\x8a\x8e\x9f]|[\x82\x84][a-z])")


@contextmanager
def open_text(path: PathLike, *, capped: bool = False) -> Iterator[TextIO]:
    r"""Streams a text file in bounded memory. Every line end reads as "\n".

    Gzip and the encoding (UTF-8, UTF-16 or Windows-1252) are told from the bytes, not from the name.
    Opening or reading raises `DataError` if the file is missing, binary, damaged or in mixed encodings.

    >>> import gzip, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "menu.txt.gz")
    ...     _ = path.write_bytes(gzip.compress("café\r\nthé\r\n".encode("utf-16")))
    ...     with open_text(path) as file:
    ...         list(file)
    ['café\n', 'thé\n']
    """
    name = os.fspath(path)
    with open_bytes(name, capped=capped) as chunks:
        head = next(chunks, b"")
        encoding, mark_length = _sniff(head, name)
        utf8 = _as_utf8(itertools.chain([head[mark_length:]], chunks), encoding, name)
        with io.TextIOWrapper(io.BufferedReader(_ChunkStream(utf8), CHUNK_BYTES), "utf-8-sig") as file:
            yield file


def _sniff(head: bytes, name: str) -> tuple[str | None, int]:
    """The encoding that the first bytes show, if they show one, and the length of its mark."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding, len(mark)
    for magic, kind in _BINARY_KINDS.items():
        if re.match(magic, head):
            raise DataError(f"{name} is {kind}, not a text file.")
    if b"\0" in head:
        evidence, encoding = max((_utf16_evidence(head[:8192], each), each) for each in _UTF16)
        if evidence:
            return encoding, 0
    if _has_controls(head):
        raise DataError(f"{name} is a binary file, not text.")
    return None, 0


def _has_controls(head: bytes) -> bool:
    sample = head[:8192].decode("latin-1")
    return len(_CONTROL.findall(sample)) > 2 + len(sample) // 20


def _utf16_evidence(sample: bytes, encoding: str) -> float:
    """Grows with the spaces, line ends and ASCII that `sample` has in `encoding`; zero if it is not in it."""
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(sample)
    except UnicodeDecodeError:
        return 0.0
    if not text or len(_CONTROL.findall(text)) > 1 + len(text) // 100:
        return 0.0
    ascii_share = len(text.encode("ascii", "ignore")) / len(text)
    gaps = sum(map(text.count, " \t\r\n"))
    # One-byte text with a stray zero also decodes, but its spaces vanish into other characters.
    keeps_gaps = gaps > 1 and 3 * gaps >= sum(map(sample.count, b" \t\r\n"))
    return gaps + ascii_share if keeps_gaps or ascii_share > 0.5 else 0.0


def _as_utf8(chunks: Iterator[bytes], encoding: str | None, name: str) -> Iterator[bytes]:
    """Checks and transcodes. With no `encoding`, the first bytes that are not ASCII settle it."""
    decoder = codecs.getincrementaldecoder(encoding or "utf-8")()
    line = 1

    def refuse(before: bytes, problem: str) -> DataError:
        at = line + _count_lines(before)
        return DataError(f"{name}, line {at}: {problem}")

    for chunk, last in itertools.chain(zip(chunks, itertools.repeat(False)), [(b"", True)]):
        if encoding != "cp1252":
            try:
                text = decoder.decode(chunk, last)
                if not text.isascii():
                    encoding = encoding or "utf-8"
            except UnicodeDecodeError as error:
                if encoding is not None:
                    problem = f"the file is {encoding.upper()} up to here, then is not. Mend this line."
                    raise refuse(error.object[: error.start].decode(encoding).encode(), problem) from None
                encoding, chunk = "cp1252", error.object
                _check_not_mixed(chunk, error.start, line, name)
                _announce_windows(name)
        if encoding == "cp1252":
            text = _decode_windows(chunk, line, name)
        utf8 = text.encode()
        if 0 in utf8 and (zeros := _ZEROS.search(utf8)):
            raise refuse(utf8[: zeros.start()], "zero bytes, so the file is damaged or mixes encodings.")
        line += _count_lines(utf8)
        yield utf8


@functools.lru_cache(maxsize=16)  # Readers open a file several times; users need to hear it once.
def _announce_windows(name: str) -> None:
    logging.getLogger("laminax").info("%s is not UTF-8, so it is read as Windows-1252.", name)


def _count_lines(data: bytes) -> int:
    return data.count(b"\n") or data.count(b"\r")


def _check_not_mixed(chunk: bytes, at: int, line: int, name: str) -> None:
    """Refuses a chunk that holds UTF-8 although its byte `at`, or an earlier chunk, is not UTF-8."""
    # Decoding rules out nearly every chunk, many times faster than the search would.
    if not chunk.decode("utf-8", "ignore").isascii() and (found := _SURELY_UTF8.search(chunk)):
        line += _count_lines(chunk[: max(at, found.start())])
        raise DataError(f"{name}, line {line}: the file mixes UTF-8 with another encoding. {_SAVE_AS_UTF8}")


def _decode_windows(chunk: bytes, line: int, name: str) -> str:
    if chunk.isascii():
        return chunk.decode("ascii")
    _check_not_mixed(chunk, 0, line, name)
    # Western words have few accented letters in a row; Cyrillic, Greek and Chinese have nothing else.
    sample = chunk[:8192]
    foreign = sum(len(word[0]) for word in _FOREIGN_WORD.finditer(sample))
    accented = len(sample.translate(None, _ASCII))
    try:
        if foreign <= accented // 2 and len(_MAC_OR_DOS_LETTER.findall(sample)) <= accented // 4:
            return chunk.decode("cp1252")
    except UnicodeDecodeError as error:
        line += _count_lines(chunk[: error.start])
    raise DataError(f"{name}, line {line}: the file is not UTF-8, UTF-16 or Windows-1252. {_SAVE_AS_UTF8}")


class _ChunkStream(io.RawIOBase):
    """An iterator of bytes as a file, so that `io` splits the lines at the speed of C."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size
