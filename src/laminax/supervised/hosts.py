"""Training across several processes, through `jax.distributed`."""

import contextlib
import re
import signal
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from laminax.errors import ConfigError, TrainingError

__all__ = ["join"]

_PATIENCE_SECONDS = 20


def join(coordinator: str, num_processes: int, process_id: int) -> None:
    """Waits for the other processes. Call it before JAX computes anything.

    Process 0 listens at `coordinator`, a `HOST:PORT`, and on no other interface.
    """
    if not re.fullmatch(r".+:\d{1,5}", coordinator):
        raise ConfigError(f'The coordinator is HOST:PORT, got "{coordinator}".')
    if not 0 <= process_id < num_processes:
        raise ConfigError(
            f"Of {num_processes} processes, ids run from 0 to {num_processes - 1}; got {process_id}."
        )
    on_sigterm = signal.getsignal(signal.SIGTERM)
    jax.distributed.initialize(
        coordinator,
        num_processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
        heartbeat_timeout_seconds=_PATIENCE_SECONDS,
        shutdown_timeout_seconds=_PATIENCE_SECONDS,
    )
    signal.signal(signal.SIGTERM, on_sigterm)  # JAX has put in a handler that swallows it.
    if jax.default_backend() == "cpu":
        # Only process 0 fills the cache, and a program that it loads never meets one that a peer compiles.
        jax.config.update("jax_enable_compilation_cache", False)


def is_chief() -> bool:
    """Whether this process is the one that writes and prints."""
    return jax.process_index() == 0


def is_alone() -> bool:
    return jax.process_count() == 1


def values_of_all(value: int) -> list[int]:
    """What each process passes, in order. All must call it together."""
    if is_alone():
        return [value]
    return multihost_utils.process_allgather(np.int32(value)).tolist()


@contextlib.contextmanager
def reporting_lost_peers() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if is_alone() or not re.search("gloo|nccl|connection", str(error), re.IGNORECASE):
            raise
        raise TrainingError(
            f"Process {jax.process_index()} lost contact with another process of the run. Start them all "
            "again, and they resume from the last checkpoint."
        ) from error
