"""Caps on memory and time for the fuzzers, which run in processes of their own."""

import faulthandler
import gzip
import io
import os
import resource
import subprocess
import sys
import zipfile
from pathlib import Path

from laminax.errors import LaminaxError
from tests.processes import memory

SECONDS_PER_FILE, SPARE_MEMORY = 20, 2**30


def run(module, *arguments):
    """What a fuzzer prints. It must end well."""
    result = subprocess.run(
        [sys.executable, "-m", module, *map(str, arguments)],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"RUST_BACKTRACE": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    return result.stdout


def cap_memory():
    if sys.platform == "linux":
        used = memory("VmSize")
        resource.setrlimit(
            resource.RLIMIT_AS, (used + SPARE_MEMORY, resource.getrlimit(resource.RLIMIT_AS)[1])
        )


def outcome(path, content, read):
    """What `read` gives when `path` holds `content`, or its refusal. A hang ends the process."""
    path.write_bytes(content)
    faulthandler.dump_traceback_later(SECONDS_PER_FILE, exit=True)
    try:
        return read()
    except LaminaxError as refusal:
        return refusal
    finally:
        faulthandler.cancel_dump_traceback_later()


def assert_refused(path, content, read, message):
    """The message tells a refusal from merely meeting the cap on memory."""
    found = outcome(path, content, read)
    assert isinstance(found, LaminaxError) and message in str(found), f"{path.name}: {found!r:.500}"


def gzip_bomb(start, repeated):
    """`start`, then about twice the cap on memory of `repeated`."""
    return gzip.compress(start) + gzip.compress(repeated * (2**20 // len(repeated))) * 2000


def zip_of(members, method=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return file.getvalue()
