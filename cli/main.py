"""Entry point of the `vsmm` command. Imports are deferred until the signal handlers are installed."""

import gc
import signal

GC_THRESHOLD = 20_000  # allocations between collections; the default slows the import of torch


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # until training installs its checkpoint handler
    gc.set_threshold(GC_THRESHOLD)
    from .shutdown import handle_termination_signals

    with handle_termination_signals():
        from .app import run_app

        run_app()
