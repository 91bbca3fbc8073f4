"""Replaces and removes files and folders so that a kill at any moment leaves each one whole or absent.

A name that ends in `.tmp` is never read. A folder is built under such a name, and given one again before
it is deleted. No portable call swaps two folders, so the old one waits as `.NAME.old` while the new moves in.
"""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def previous(folder: Path) -> Path:
    """Where a folder waits while it is being replaced."""
    return folder.with_name(f".{folder.name}.old")


def locate(folder: Path) -> Path:
    """The folder, or its previous copy if a replacement stopped half way."""
    return previous(folder) if not os.path.exists(folder) and os.path.exists(previous(folder)) else folder


@contextmanager
def scratch_folder(beside: Path) -> Iterator[Path]:
    """An empty folder on the same file system, removed afterwards unless it was renamed."""
    _make_folders(beside.parent)
    scratch = _temporary_name(beside)
    scratch.mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes this name, on the disk, when the block ends well. It follows no link."""
    _make_folders(path.parent)
    scratch = _temporary_name(path)
    file = scratch.open("xb")
    try:
        with suppress(OSError):
            shutil.copymode(path, scratch)  # A private file stays private.
        yield file
        file.flush()
        os.fsync(file.fileno())
        file.close()
        scratch.replace(path)
        sync_folder(path.parent)
    finally:
        with suppress(OSError):
            file.close()
        scratch.unlink(missing_ok=True)


def write_bytes(path: Path, contents: bytes | bytearray) -> None:
    with replacing(path) as file:
        file.write(contents)


def install(finished: Path, folder: Path) -> None:
    """Moves a finished folder to its name, in place of any that is there."""
    sync_folder(finished)
    settle(folder)
    if folder.exists():
        folder.rename(previous(folder))
    try:
        finished.rename(folder)
        sync_folder(folder.parent)
    except OSError:
        with suppress(OSError):
            previous(folder).rename(folder)  # Fails, as it should, if the new folder is in place.
        raise
    settle(folder)


def settle(folder: Path) -> None:
    """Ends a replacement: drops the previous copy, or puts it back if the new one never arrived."""
    if not previous(folder).exists():
        return
    if folder.exists():
        _discard(previous(folder))
    else:
        previous(folder).rename(folder)


def remove(folder: Path) -> None:
    """Deletes a folder, and any previous copy that would otherwise take its place."""
    settle(folder)
    _discard(folder)


def sync_folder(folder: Path) -> None:
    """Makes the folder's entries survive a loss of power, where the system can."""
    if os.name == "nt":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def _make_folders(folder: Path) -> None:
    if not folder.is_dir():
        _make_folders(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def _discard(folder: Path) -> None:
    doomed = folder.rename(_temporary_name(folder))
    sync_folder(doomed.parent)
    shutil.rmtree(doomed, ignore_errors=True)


def _temporary_name(path: Path) -> Path:
    return path.with_name(f".{path.name.lstrip('.')[:48]}.{os.urandom(4).hex()}.tmp")
