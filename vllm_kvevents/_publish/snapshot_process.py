"""The engine's side of the snapshot worker, the process that keeps the engine's snapshots.

For a large cache, cleaning up stores and making a snapshot take seconds. A thread doing that work
would delay the scheduler, which releases the GIL at every torch call.
"""

import contextlib
import logging
import os
import socket
import struct
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from msgspec import Raw

from .request_server import SnapshotUnavailableError
from .snapshot_worker import LENGTH_BYTES, framed

MAX_BACKLOG_BYTES = 256 << 20
_WRITE_BYTES = 4 << 20
_WRITE_SECONDS = 0.1
_REPLY_SECONDS = 120
# Copying one batch of a snapshot holds the GIL. A pause after each batch lets the engine step.
_PAUSE_SECONDS = 0.01

# In a patched vLLM the package is `vllm._kvevents`, and importing that would import torch. So
# the worker imports the package from its folder, under the name `kvevents`.
_START_WORKER = """
import sys, types
sys.modules["kvevents"] = types.ModuleType("kvevents")
sys.modules["kvevents"].__path__ = [sys.argv[1]]
from kvevents._publish.snapshot_worker import main
main(int(sys.argv[2]), int(sys.argv[3]))
"""

_logger = logging.getLogger("vllm.kvevents")


class SnapshotProcess:
    """Starts the worker and feeds it batches. Only reading a snapshot waits for the worker.

    If the worker dies, hangs or falls too far behind, there are no more snapshots.

    Raises:
        OSError: the worker cannot be started.
    """

    def __init__(self) -> None:
        self._socket, worker_socket = socket.socketpair()
        # Blocking, so that a whole message is read without taking the GIL in between.
        self._socket.setblocking(True)
        worker_socket.setblocking(True)
        timeout = struct.pack("ll", _REPLY_SECONDS, 0)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout)
        with worker_socket:
            self._worker = _start_worker(worker_socket.fileno())
        self._backlog: deque[bytes] = deque()
        # Each counter is changed by only one thread, so neither needs a lock.
        self._bytes_queued = 0
        self._bytes_written = 0
        self._wake = threading.Event()
        self._ended = threading.Lock()  # a flag: acquired once, and never released
        self._writer = threading.Thread(target=self._write, name="kvevents-feeder", daemon=True)
        self._writer.start()

    def feed(self, payload: bytes) -> None:
        """Pass on the engine's next batch."""
        if self._ended.locked():
            return
        self._backlog.append(payload)
        self._bytes_queued += len(payload)
        if self._bytes_queued - self._bytes_written > MAX_BACKLOG_BYTES:
            self.give_up(f"its snapshot process fell {MAX_BACKLOG_BYTES >> 20} MiB behind")

    def capture(self) -> Iterator[Raw]:
        """Ask for a snapshot as of the last batch fed. Read all of it before the next call."""
        if self._ended.locked():
            raise SnapshotUnavailableError
        self._backlog.append(b"")
        self._wake.set()
        return self._read_snapshot()

    def give_up(self, reason: str) -> None:
        """End the worker because no later snapshot would be correct, and log the reason once."""
        if self._end():
            _logger.error("kvevents serves no more snapshots: %s. Events go on.", reason)

    def close(self) -> None:
        """End the worker, and wait until it is gone."""
        self._end()
        self._writer.join()
        self._socket.close()

    def _end(self) -> bool:
        """Kill the worker. Returns False if an earlier call has done so."""
        if not self._ended.acquire(blocking=False):
            return False
        self._worker.kill()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes the threads that wait on the socket
        self._wake.set()
        return True

    def _write(self) -> None:
        """Write the backlog a few times a second. A wake-up for each batch would cost more."""
        with contextlib.suppress(OSError):
            while not self._ended.locked() and self._worker.poll() is None:
                self._wake.wait(_WRITE_SECONDS)
                self._wake.clear()
                while self._backlog:
                    self._write_some()
        self.give_up("its snapshot process has died")
        self._backlog.clear()
        self._worker.wait()

    def _write_some(self) -> None:
        parts: list[bytes | Raw] = []
        size = 0
        while self._backlog and size < _WRITE_BYTES:
            payload = self._backlog.popleft()
            parts += framed(payload)
            size += len(payload)
        self._socket.sendall(b"".join(parts))
        self._bytes_written += size

    def _read_snapshot(self) -> Iterator[Raw]:
        try:
            while length := int.from_bytes(self._read(LENGTH_BYTES)):
                yield Raw(self._read(length))
                time.sleep(_PAUSE_SECONDS)
        except BaseException as error:  # the unread rest would be taken for the next snapshot
            self.give_up("its snapshot process does not answer")
            if isinstance(error, OSError):
                raise SnapshotUnavailableError from None
            raise

    def _read(self, length: int) -> bytes:
        data = b""
        while len(data) < length:
            part = self._socket.recv(length - len(data), socket.MSG_WAITALL)
            if not part:
                raise ConnectionError
            data += part
        return data


def _start_worker(descriptor: int) -> "subprocess.Popen[bytes]":
    package = Path(__file__).parents[1]
    arguments = map(str, (package, descriptor, os.getpid()))
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _START_WORKER, *arguments],
            stdin=subprocess.DEVNULL,
            pass_fds=[descriptor],
            # The engine may have found msgspec on a path that it set itself.
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
    except OSError as error:
        raise OSError(f"cannot start its snapshot process: {error}") from None
