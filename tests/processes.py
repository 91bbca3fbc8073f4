"""Starting laminax in other processes. Those of several hosts meet on loopback, at an explicit address."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

TINY_LM = [
    "train.eval_steps=2",
    "TransformerLM.n_layers=1",
    "TransformerLM.d_model=16",
    "TransformerLM.d_ff=16",
    "TransformerLM.dropout=0.1",
    "text_inputs.context=8",
    "text_inputs.batch_size=4",
]


def sets(*bindings):
    return [word for binding in bindings for word in ("--set", binding)]


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextlib.contextmanager
def started(module, *arguments, n_devices=1, optimises=False):
    environment = os.environ | {
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={n_devices}",
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "0" if optimises else "1",
    }
    with subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        cwd=Path(__file__).parents[1],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(process, status=0):
    out, errors = process.communicate(timeout=400)
    assert process.returncode == status, errors
    return out


def wait_until(is_so, *processes):
    deadline = time.monotonic() + 400
    while not is_so():
        for process in processes:
            assert process.poll() is None or is_so(), process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.001)


def memory(field):
    """A size in this process's status, such as "VmRSS", in bytes. It needs Linux."""
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])
