"""Calling a function periodically in a background thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def call_periodically(function: Callable[[], None], interval_seconds: float) -> Iterator[None]:
    """Call `function` after each interval inside the context, and once more on exit."""
    done = threading.Event()

    def call_until_done() -> None:
        while not done.wait(interval_seconds):
            function()

    thread = threading.Thread(target=call_until_done, name=function.__name__, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        function()
