"""Opens a file, gzipped or not, as bytes or as text in whichever encoding it was saved."""

import codecs
import functools
import gzip
import io
import itertools
import logging
import math
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO

from laminax.arguments import PathLike
from laminax.errors import ConfigError, DataError
from laminax.files import MAX_EXPANSION, failing_as, unpacking_limit

_CHUNK_BYTES = 1 << 18
_SAMPLE_CHUNKS = 4
_ENCODINGS = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("iso8859-2", "koi8-r", "cp866", "mac-roman", "cp932", "euc_jis_2004", "cp949", "gb18030", "big5hkscs"),
]
_BINARY_FORMATS = {
    rb"PK\x03\x04": "a zip archive or a workbook",
    rb"\xd0\xcf\x11\xe0": "an old or password-protected Office file",
    rb"%PDF-\d": "a PDF file",
    rb"PAR1\x15": "a Parquet file",
    rb"BZh\d1AY&SY": "a bzip2 archive",
    rb"\xfd7zXZ": "an xz archive",
    rb"\x28\xb5\x2f\xfd": "a Zstandard archive",
}
_CONTROL_BYTES = bytes([*range(9), *range(14, 26), *range(28, 31)])
_NOT_ASCII = re.compile(rb"[\x00\x80-\xff]")  # A zero may be half of a UTF-16 character.
_ZEROS = re.compile(rb"\x00.?\x00")  # Exports leave a lone one after a text, which is harmless.
# What other encodings rarely spell by chance: Latin letters, punctuation, emoji, or several characters.
_UTF8 = re.compile(
    rb"(?:[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}){2,}"
    rb"|[\xc2\xc3\xc5][\x80-\xbf]|\xe2[\x80-\x9e][\x80-\xbf]|\xf0\x9f[\x80-\xbf]{2}"
)


@contextmanager
def open_bytes(name: str, *, capped: bool = False) -> Iterator[Iterator[bytes]]:
    """The file's bytes in chunks, with gzip undone. `capped` limits how far it may expand."""
    with ExitStack() as stack:
        if os.path.isdir(name):
            raise DataError(f"{name} is a folder, not a file.")
        if not os.path.exists(name):
            raise DataError(f"{name} does not exist.")
        with failing_as(DataError, f"{name} cannot be read", caught=OSError):
            file = stack.enter_context(open(name, "rb"))
            compressed = file.peek(2).startswith(b"\x1f\x8b")
        limit = unpacking_limit(name) if capped and compressed else math.inf
        yield _chunks(stack.enter_context(gzip.GzipFile(fileobj=file)) if compressed else file, name, limit)


def _chunks(file: io.BufferedIOBase, name: str, limit: float) -> Iterator[bytes]:
    damaged: Any = (EOFError, zlib.error, gzip.BadGzipFile)
    with (
        failing_as(DataError, f"{name} cannot be read", caught=OSError),
        failing_as(DataError, f"{name} is a damaged gzip file", "Copy or download it again.", damaged),
    ):
        while chunk := file.read(_CHUNK_BYTES):
            if (limit := limit - len(chunk)) < 0:
                problem = f"unpacks to over {MAX_EXPANSION} times its size"
                raise DataError(f"{name} {problem}. If it is sound, unpack it first.")
            yield chunk


@contextmanager
def open_text(path: PathLike, *, encoding: str | None = None, capped: bool = False) -> Iterator[TextIO]:
    r"""Streams a text file in bounded memory. Every line end reads as "\n".

    With no `encoding`, it is detected from 1 MiB of the file, starting where the text stops being ASCII.
    Opening or reading raises `DataError` if the file is missing, binary, damaged or in mixed encodings.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "menu.txt.gz")
    ...     _ = path.write_bytes(gzip.compress("café\r\nthé\r\n".encode("utf-16")))
    ...     with open_text(path) as file:
    ...         list(file)
    ['café\n', 'thé\n']
    """
    name = os.fspath(path)
    with failing_as(ConfigError, f"Cannot read {name}", "Give --encoding a name such as cp1250."):
        "".encode(encoding or "utf-8")
    with open_bytes(name, capped=capped) as chunks:
        head = next(chunks, b"")
        for magic, kind in _BINARY_FORMATS.items():
            if re.match(magic, head):
                raise DataError(f"{name} is {kind}, not a text file.")
        utf8 = _to_utf8(itertools.chain([head], chunks), encoding, name)
        with io.TextIOWrapper(io.BufferedReader(_ChunkStream(utf8), _CHUNK_BYTES), "utf-8-sig") as file:
            yield file


def _detect_encoding(sample: bytes, name: str) -> str:
    import chardet

    # To chardet a single control character, such as DOS's end of file, makes a short text binary.
    if len(sample) - len(cleaned := sample.translate(None, _CONTROL_BYTES)) <= 2 + len(sample) // 20:
        sample = cleaned.translate(None, b"\x1a\x1b\x1f")
    guesses = chardet.detect_all(
        sample, True, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS, compat_names=False
    )
    # A few accents in English fit every Latin page about equally, so the commonest gets a head start.
    encoding = max(guesses, key=lambda it: it["confidence"] + 0.02 * (it["encoding"] == "cp1252"))["encoding"]
    if encoding is None:
        raise DataError(f"{name} is a binary file, not text. If it is text, give its --encoding.")
    if encoding.startswith("utf-"):
        return encoding
    # One bad byte rules UTF-8 out for chardet. Such a file must stop at that byte, and not be garbled.
    if 2 * len(b"".join(_UTF8.findall(sample))) >= len(sample) - len(sample.decode("ascii", "ignore")):
        return "utf-8"
    _log_encoding(name, encoding)
    return encoding


@functools.lru_cache(maxsize=16)  # Readers open a file several times, and users need to hear it once.
def _log_encoding(name: str, encoding: str) -> None:
    logging.getLogger("laminax").info("%s is read as %s. If that is wrong, give --encoding.", name, encoding)


def _to_utf8(chunks: Iterator[bytes], given: str | None, name: str) -> Iterator[bytes]:
    """Decodes strictly, and counts lines for the error."""
    line, encoding = 1, given

    def error_after(before: bytes, problem: str) -> DataError:
        advice = "Mend this line, or give the file's --encoding."
        return DataError(f"{name}, line {line + _count_lines(before)}: {problem}. {advice}")

    while not encoding and (chunk := next(chunks, b"")):
        if (not chunk.isascii() or 0 in chunk) and (found := _NOT_ASCII.search(chunk)):
            ahead = [chunk, *itertools.islice(chunks, _SAMPLE_CHUNKS - 1)]
            encoding = _detect_encoding(b"".join(ahead)[max(found.start() - 4096, 0) :], name)
            chunks = itertools.chain(ahead, chunks)
        else:
            line += _count_lines(chunk)
            yield chunk
    decoder = codecs.getincrementaldecoder(encoding := encoding or "utf-8")()
    for chunk in itertools.chain(chunks, [b""]):
        try:
            utf8 = decoder.decode(chunk, final=not chunk).encode()
        except UnicodeError as error:
            before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
            problem = f"the file is {encoding.upper()} up to here, then is not"
            raise error_after(before.decode(encoding, "ignore").encode(), problem) from None
        if encoding == "cp1252" and not given and (found := _UTF8.search(chunk)):
            raise error_after(chunk[: found.start()], "the file mixes UTF-8 with another encoding")
        if 0 in utf8 and (found := _ZEROS.search(utf8)):
            raise error_after(utf8[: found.start()], "zero bytes, so the file is damaged or mixes encodings")
        line += _count_lines(utf8)
        yield utf8


def _count_lines(data: bytes) -> int:
    return data.count(b"\n") or data.count(b"\r")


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
