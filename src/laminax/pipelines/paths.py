"""The paths of the files that a job reads and writes."""

import os
from contextlib import suppress

from laminax.arguments import PathLike
from laminax.errors import DataError


def absolute(path: PathLike) -> str:
    """As a run records a path, so that it can be resumed and evaluated from any folder."""
    return os.path.abspath(os.path.expanduser(path))


def output_name(output_path: PathLike, input_path: PathLike) -> str:
    """The file to write, which must not be the one that is read."""
    name = os.path.expanduser(output_path)
    with suppress(OSError):
        if os.path.samefile(os.path.expanduser(input_path), name):
            raise DataError(f"{name} is also the input, which would be lost. Choose another output file.")
    return name
