"""Turns SIGTERM, SIGUSR1 and a first Ctrl-C into a request to stop at the next safe point."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from . import comm, progress

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@contextmanager
def deferred() -> Iterator[None]:
    """Within this block a stop signal is only noted. A second Ctrl-C raises as usual."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def note_request(number: int, _frame: object) -> None:
        progress.current.stop_signal = progress.current.stop_signal or number
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    previous = {number: signal.signal(number, note_request) for number in STOP_SIGNALS}
    progress.note(hears_signals=True, stop_signal=0)
    try:
        yield
    finally:
        progress.note(hears_signals=False, stop_signal=0)
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


def stop_if_requested() -> None:
    """If this rank was signalled, raises Interrupted here and in the others' next collective."""
    if progress.current.stop_signal:
        comm.interrupt_all(progress.current.stop_signal)
