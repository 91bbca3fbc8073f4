"""Holding SIGTERM and Ctrl-C back until the step has ended and been saved."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator
from typing import Any


@dataclasses.dataclass
class Interrupt:
    received: signal.Signals | None = None

    def deliver(self) -> None:
        """Ends the program as the signal would have."""
        raise KeyboardInterrupt if self.received == signal.SIGINT else SystemExit(128 + signal.SIGTERM)


@contextlib.contextmanager
def deferred() -> Iterator[Interrupt]:
    """Notes a signal instead of acting on it. A second Ctrl-C does not wait."""
    interrupt = Interrupt()

    def note(number: int, frame: Any) -> None:
        if interrupt.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        interrupt.received = signal.Signals(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield interrupt
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
