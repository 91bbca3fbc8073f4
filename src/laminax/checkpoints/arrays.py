"""Safetensors files, and arrays as bytes."""

import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from laminax.checkpoints.failures import reading
from laminax.errors import CheckpointError

Arrays: TypeAlias = dict[str, np.ndarray]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_INTEGERS = [f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)]
STORABLE_DTYPES = frozenset([BFLOAT16, *map(np.dtype, ["?", "f2", "f4", "f8", "c8", *_INTEGERS])])


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The array's memory in C order, as a vector of uint8."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8) if array.nbytes else np.zeros(0, np.uint8)


def checksum(array: np.ndarray) -> int:
    """CRC-32 of the dtype and shape, spelt as in `float32[2, 3]`, followed by the bytes."""
    return zlib.crc32(as_bytes(array).data, zlib.crc32(f"{array.dtype.name}{list(array.shape)}".encode()))


def write_safetensors(
    path: Path, arrays: Mapping[str, np.ndarray], metadata: dict[str, str] | None = None
) -> None:
    """Writes a new file and syncs it to the disk."""
    path.touch()
    usual_mode = path.stat().st_mode
    # The library writes an array's memory as it lies, which would scramble a transposed one.
    safetensors.numpy.save_file(
        {name: np.asarray(a, order="C") for name, a in arrays.items()}, path, metadata
    )
    if path.stat().st_mode != usual_mode:
        path.chmod(usual_mode)  # The library ignores the umask and leaves the file private.
    with safetensors.safe_open(path, "numpy"):
        pass  # It can write a header that is too long for it to read.
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    """The library's handle on a file. Whatever fails while it is open becomes a CheckpointError."""
    with reading(path):
        path.open("rb").close()  # The library reports every failure to open as a missing file.
        with safetensors.safe_open(path, "numpy") as file:
            yield file


def read_safetensors(path: Path) -> Arrays:
    """Every array of a file that anyone wrote."""
    arrays = {}
    with open_safetensors(path) as file:
        for name in file.offset_keys():
            dtype = file.get_slice(name).get_dtype()
            if dtype.startswith(("F4", "F6_", "F8_")):
                raise CheckpointError(
                    f'"{name}" in {path} is quantised ({dtype}), which laminax cannot read.'
                )
            arrays[name] = file.get_tensor(name)
    return arrays
