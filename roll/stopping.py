"""The first Ctrl-C or SIGTERM asks the run to stop after its step. The second stops it at once."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_NOTICE = b"\nFinishing this step and saving it. Ctrl-C again stops at once.\n"


@contextmanager
def stop_signals(on_first: Callable[[], object]) -> Iterator[None]:
    def first(*_: object) -> None:
        for number in before:
            signal.signal(number, signal.default_int_handler)
        on_first()
        with suppress(OSError):
            os.write(2, _NOTICE)  # print could break into another print

    on_main = threading.current_thread() is threading.main_thread()
    before = {n: signal.signal(n, first) for n in (signal.SIGINT, signal.SIGTERM) if on_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
