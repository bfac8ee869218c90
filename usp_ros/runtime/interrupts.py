"""Ctrl-C and SIGTERM as one KeyboardInterrupt, so that a command unwinds and removes its half-written outputs.

Python raises it wherever the main thread is: native code may turn it into another error, and a finaliser drops it.
"""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_RETRY_SECONDS = 0.2


@dataclass
class _State:
    asked: bool = False
    raised: bool = False
    held: bool = False


_state = _State()


@contextmanager
def interruptible() -> Iterator[None]:
    """For the whole of a command. A dropped interrupt is raised again, and an error that follows one counts as it."""
    for number in _SIGNALS:
        signal.signal(number, _on_signal)
    try:
        yield
    except Exception as error:
        if _state.raised:
            raise KeyboardInterrupt from error
        raise
    finally:
        if _state.asked:
            signal.setitimer(signal.ITIMER_REAL, 0)
            for number in (*_SIGNALS, signal.SIGALRM):
                signal.signal(number, signal.SIG_IGN)
        _state.asked = _state.raised = False


@contextmanager
def held_back() -> Iterator[None]:
    """The interrupt waits for the end of this short block."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before, _state.held = _state.held, True
    try:
        yield
    finally:
        _state.held = before
    _raise_if_due()


def _on_signal(*_: object) -> None:
    _state.asked = True
    signal.signal(signal.SIGALRM, _on_signal)
    signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)
    _raise_if_due()


def _raise_if_due() -> None:
    # `ros2 launch` repeats the signal, and that must not cut the cleaning up short.
    unwinding = _state.raised and sys.exc_info()[1] is not None
    if _state.asked and not _state.held and not unwinding:
        _state.raised = True
        raise KeyboardInterrupt
