import signal
import subprocess
import sys

import pytest

from laminax import atomic

SCRIPT = """
import signal, sys
from pathlib import Path
from laminax import atomic
folder, number = Path(sys.argv[1]), int(sys.argv[2])
signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
with atomic.replacing(folder / "out.csv") as file, atomic.scratch_folder(folder / "exported") as scratch:
    file.write(b"half")
    atomic.write_bytes(scratch / "config.json", b"{}")
    signal.raise_signal(number)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_process_and_leaves_no_partial_file(number, tmp_path):
    (tmp_path / "out.csv").write_text("older")
    ended = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path, str(number.value)], capture_output=True)
    assert ended.returncode == -number
    assert {it.name: it.read_text() for it in tmp_path.iterdir()} == {"out.csv": "older"}


@pytest.mark.parametrize("handler", [signal.SIG_IGN, signal.SIG_DFL])
def test_a_write_leaves_the_handlers_as_it_found_them(handler, tmp_path):
    before = signal.signal(signal.SIGHUP, handler)
    try:
        with atomic.replacing(tmp_path / "out") as file:
            if handler == signal.SIG_IGN:
                signal.raise_signal(signal.SIGHUP)
            file.write(b"whole")
        assert signal.getsignal(signal.SIGHUP) == handler
    finally:
        signal.signal(signal.SIGHUP, before)
    assert (tmp_path / "out").read_bytes() == b"whole"


@pytest.mark.parametrize("name", ["C:/runs/a", "runs/12:30/a", "/data/store:/a", "./store:/a", "a:b"])
def test_a_colon_alone_makes_no_url(name):
    assert atomic.destination(name).name == name.rpartition("/")[2]
