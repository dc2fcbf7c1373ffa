"""A program in a real terminal, and the screen that it draws. Run as a program, it is `bitmill` with set answers."""

import json
import os
import select
import signal
import subprocess
import sys
import time

import pyte
from scripting import script

from bitmill.cli import main, options

ROWS, COLUMNS = 20, 60


class Terminal:
    def __init__(self, *command):
        import fcntl
        import termios

        def let_ctrl_c_interrupt():
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # Tests that run in a shell's background inherit it ignored.

        self._keyboard, own = os.openpty()
        termios.tcsetwinsize(own, (ROWS, COLUMNS))
        environment = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES", "NO_COLOR")}
        self.process = subprocess.Popen(
            list(map(str, command)),
            **dict.fromkeys(("stdin", "stdout", "stderr"), own),
            env=environment | {"TERM": "xterm-256color", "HF_HUB_OFFLINE": "1"},
            start_new_session=True,
            preexec_fn=let_ctrl_c_interrupt,
        )
        os.close(own)
        self.received = b""
        self.screen = pyte.HistoryScreen(COLUMNS, ROWS, history=10_000)
        self.screen.write_process_input = self.type  # It answers where its cursor is.
        self._stream = pyte.ByteStream(self.screen)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._keyboard)

    @property
    def text(self):
        """With what has scrolled away."""
        gone = ("".join(line[column].data for column in range(COLUMNS)) for line in self.screen.history.top)
        return "\n".join(line.rstrip() for line in (*gone, *self.screen.display)).rstrip()

    def type(self, keys):
        os.write(self._keyboard, keys.encode())

    def until(self, is_ready):
        deadline = time.monotonic() + 120
        while not is_ready(self.text):
            assert time.monotonic() < deadline, self.text
            if select.select([self._keyboard], [], [], 1)[0]:
                self.received += (part := os.read(self._keyboard, 1 << 16))
                self._stream.feed(part)
        return self.text

    def send(self, keys):
        """At a prompt. Returns what is shown up to the next."""
        before = self.until(lambda text: text.endswith("\n>"))
        self.type(keys)
        return self.until(lambda text: text.endswith("\n>") and len(text) > len(before))[len(before) - 1 : -2]


def with_answers(load_model, answers):
    """Each comes a byte at a time, slowly enough to be drawn while it grows."""

    def load(*arguments):
        model = load_model(*arguments)

        def stream(*arguments):
            script(model, (time.sleep(0.003) or token for token in [*next(answers).encode(), 257]))
            return type(model.engine).stream(model.engine, *arguments)

        model.engine.stream = stream
        return model

    return load


if __name__ == "__main__":
    options.load_model = with_answers(options.load_model, iter(json.loads(sys.argv.pop(1))))
    main.main()
