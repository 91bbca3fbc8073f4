"""Opens a file as bytes, gzipped or not."""

import gzip
import io
import math
import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from laminax.errors import DataError
from laminax.files import MAX_EXPANSION, unpacking_limit

CHUNK_BYTES = 1 << 18


@contextmanager
def open_bytes(name: str, *, capped: bool = False) -> Iterator[Iterator[bytes]]:
    """The file's bytes in large chunks, with gzip undone. A caller that keeps them all has them `capped`."""
    with ExitStack() as stack:
        try:
            file = stack.enter_context(open(name, "rb"))
            compressed = file.peek(2).startswith(b"\x1f\x8b")
        except FileNotFoundError:
            raise DataError(f"{name} does not exist.") from None
        except OSError as error:
            problem = (
                "is a folder, not a file" if os.path.isdir(name) else f"cannot be read: {error.strerror}"
            )
            raise DataError(f"{name} {problem}.") from None
        limit = unpacking_limit(name) if capped and compressed else math.inf
        yield _chunks(stack.enter_context(gzip.GzipFile(fileobj=file)) if compressed else file, name, limit)


def _chunks(file: io.BufferedIOBase, name: str, limit: float) -> Iterator[bytes]:
    try:
        while chunk := file.read(CHUNK_BYTES):
            if (limit := limit - len(chunk)) < 0:
                raise DataError(
                    f"{name} unpacks to over {MAX_EXPANSION} times its size. If it is sound, unpack it first."
                )
            yield chunk
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(f"{name} is a damaged gzip file ({error}). Copy or download it again.") from None
    except OSError as error:
        raise DataError(f"{name} cannot be read: {error.strerror}.") from None
