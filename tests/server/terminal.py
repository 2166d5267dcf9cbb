"""A command in a pseudo-terminal, and the screen that a user would see."""

import contextlib
import os
import pty
import select
import subprocess
import termios

import pyte


class Terminal(subprocess.Popen):
    def __init__(self, command, rows=60, columns=150):
        self._ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (rows, columns))
        env = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")}
        super().__init__(
            command, stdin=theirs, stdout=theirs, stderr=theirs, env={**env, "TERM": "xterm"}
        )
        os.close(theirs)
        self.output = b""
        self._screen = pyte.Screen(columns, rows)
        self._stream = pyte.ByteStream(self._screen)

    def screen(self):
        with contextlib.suppress(OSError):  # once the command has ended
            while select.select([self._ours], [], [], 0.05)[0]:
                if not (data := os.read(self._ours, 1 << 16)):
                    break
                self.output += data
                self._stream.feed(data)
        return "\n".join(self._screen.display)

    def __exit__(self, *exc_info):
        self.kill()
        super().__exit__(*exc_info)
        os.close(self._ours)
