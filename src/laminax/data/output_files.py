"""Writing a result so that it appears whole or not at all."""

import gzip
import io
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from laminax.arguments import PathLike
from laminax.errors import DataError
from laminax.files import failing_as


@contextmanager
def replacing(name: str) -> Iterator[io.BufferedIOBase]:
    """A file that takes this name when the block ends well; gzipped if the name ends in `.gz`."""
    target = Path(os.path.realpath(name))
    partial = target.with_name(f".{secrets.token_hex(6)}.partial")
    with writing(name):
        if target.exists() and not target.is_file():
            raise DataError(f"{name} is a folder or a device, not a file. Choose another output file.")
        target.parent.mkdir(parents=True, exist_ok=True)
        raw = partial.open("xb")
    file = gzip.GzipFile("", "wb", 6, raw, mtime=0) if name.lower().endswith(".gz") else raw
    try:
        with suppress(OSError):
            shutil.copymode(target, partial)  # A private file stays private.
        yield file
        with writing(name):
            if file is not raw:
                file.close()
            raw.flush()
            os.fsync(raw.fileno())
            raw.close()
            partial.replace(target)
    finally:
        for each in (file, raw):
            with suppress(OSError):
                each.close()
        partial.unlink(missing_ok=True)


def writing(name: str) -> AbstractContextManager[None]:
    """Turns a failure of the system into a DataError that names what was being written."""
    return failing_as(DataError, f"Cannot write {name}", caught=OSError)


def output_name(output_path: PathLike, input_path: PathLike | None) -> str:
    """The file to write, which must not be the one that is read."""
    name = os.path.expanduser(output_path)
    with suppress(OSError):
        if input_path is not None and os.path.samefile(os.path.expanduser(input_path), name):
            raise DataError(f"{name} is also the input, which would be lost. Choose another output file.")
    return name
