"""A process-wide setting that speeds up agents whose environments run on the host."""

import jax

__all__ = ["dispatch_inline"]


def dispatch_inline() -> None:
    """Makes JAX run CPU programs on the thread that calls them. Call it before JAX's first computation.

    Otherwise each action waits for another thread to wake, which takes longer than choosing it. Nothing is
    lost, since a rollout needs each action before it can go on; but supervised training then no longer
    overlaps its steps with reading data.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", False)
