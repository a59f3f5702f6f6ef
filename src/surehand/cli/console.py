"""Console output and stop signals, shared by the commands."""

from __future__ import annotations

import signal

from surehand.core.logs import logger, logs_json

STOPPING = "Stopping once the open requests are answered. Press Ctrl-C again to stop now."


def echo(text: str) -> None:
    if logs_json():
        logger.info("%s", " ".join(text.split()))
    else:
        print(text, flush=True)


def stop_signals() -> list[signal.Signals]:
    """The signals that stop a command. SIGINT always does, but SIGHUP does not under nohup."""
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]
