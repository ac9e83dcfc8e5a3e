"""Holding Ctrl-C and SIGTERM back until a run has saved."""

import contextlib
import os
import signal
import threading
from types import FrameType
from typing import Any, NoReturn, Self


class Interruption:
    """Inside this context a signal is only noted. It takes effect at `deliver`, or at the end.

    Python gives signals to the main thread alone, so in any other this does nothing.

    Attributes:
        number: The signal that is held back, or 0.
    """

    def __init__(self) -> None:
        self.number = 0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                # None is a handler from outside Python, which could not be put back.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._restore()
        if self.number and failure is None:
            self.deliver()

    def deliver(self) -> NoReturn:
        """Call the program's own handler, if it has one, and stop."""
        self._restore()
        if callable(handler := self._handlers.get(self.number)):
            handler(self.number, None)
        raise KeyboardInterrupt if self.number == signal.SIGINT else SystemExit(128 + self.number)

    def _note(self, number: int, _: FrameType | None) -> None:
        if not self.number:
            self.number = number
            # `print` cannot be entered again, and the signal may have come in the middle of one.
            with contextlib.suppress(OSError):
                os.write(2, b"\nsaving, then stopping; Ctrl-C now stops at once\n")
        elif number == signal.SIGINT:  # launchers repeat SIGTERM without meaning more by it
            raise KeyboardInterrupt

    def _restore(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
