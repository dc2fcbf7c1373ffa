"""The `bitmill` command's entry point. It imports the rest late, so that an early Ctrl-C is tidy too."""

import signal
import sys


def main() -> None:
    try:
        from bitmill.cli import app

        app.main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
