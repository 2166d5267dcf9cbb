"""vLLM in a child process, which starts at its first use. Imports nothing from vLLM.

vLLM takes seconds to import, keeps global state and logs to standard output. The child sees no GPU
and loads no plugin, whatever the caller's process has.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, Self

from ..._analysis.replay.schedulers import ParsedFlags, ReplayError, Served
from ..._cache.layout import EngineDescription
from ..._engine.releases import OLDEST_FOR_SANDBOX, is_older
from ..._errors import UserError
from ..._requests.workload import Setup, Workload
from .. import launch
from . import limits

_VARIABLES = {"CUDA_VISIBLE_DEVICES": "", "VLLM_LOGGING_LEVEL": "ERROR", "VLLM_PLUGINS": ""}
_CHILD_BYTES = 750_000_000  # with vLLM imported and a workload read
_EXIT_SECONDS = 5

_Progress = Callable[[float], None]


class VllmProcess:
    """A context manager, which ends the child and the child's workers.

    Any failure of the child or a worker is a `ReplayError`. The next call then starts a new child.

    Args:
        class_name: the class whose methods the child runs, as "module:Class".
        gpu: the GPU that the child pretends to have, if it builds a real model.
    """

    def __init__(self, class_name: str, gpu: str | None = None) -> None:
        self._class_name = class_name
        self._gpu = gpu
        self._stack = contextlib.ExitStack()
        self._connection: Connection | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stop()

    def call(self, name: str, *arguments: object, progress: _Progress | None = None) -> Any:
        """Call a method in the child. With `progress`, the method takes that as a last argument."""
        try:
            answer = self._ask(name, arguments, progress)
        except BaseException:  # also Ctrl-C, after which the child's answer would be stale
            self._stop()
            raise
        if isinstance(answer, ReplayError):
            self._stop()
        if isinstance(answer, UserError):
            raise answer
        return answer

    def _ask(self, name: str, arguments: object, progress: _Progress | None) -> Any:
        connection = self._connection or self._start()
        with self._naming_the_childs_end():
            connection.send((name, arguments, progress is not None))
        while True:
            with self._naming_the_childs_end():
                answer = connection.recv()
            if progress is None or not isinstance(answer, float):
                return answer
            progress(answer)

    @contextlib.contextmanager
    def _naming_the_childs_end(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            raise ReplayError(f"the process that runs vLLM's scheduler {self._ending()}") from None

    def _ending(self) -> str:
        """How the child ended, as the rest of a sentence about the child."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(_EXIT_SECONDS)
        status = self._child.returncode or 0
        if status == -signal.SIGKILL:
            return "was killed, perhaps because memory ran out"
        if status < 0:
            return f"was ended by signal {-status}"
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return f"ended: {lines[-1]}" if lines else f"ended with status {status}"

    def _start(self) -> Connection:
        limits.count_that_fits(1, _CHILD_BYTES, "vLLM's scheduler")
        try:
            self._log = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # torch makes folders
            scratch = self._stack.enter_context(folder)
        except OSError as error:
            raise ReplayError(
                f"vLLM's scheduler needs a temporary folder: {error}. Set TMPDIR to a writable one"
            ) from None
        variables = {**os.environ, **_VARIABLES, "TMPDIR": scratch}
        command = [sys.executable, "-P", "-m", f"{__package__}.child", self._class_name]
        try:
            ours, theirs = socket.socketpair()
            self._connection = self._stack.enter_context(Connection(ours.detach()))
            with theirs:
                self._child = subprocess.Popen(
                    [*command, str(theirs.fileno())],
                    env=launch.environment("full", variables, self._gpu),
                    stdin=subprocess.PIPE,  # the child and its workers end when this closes
                    stdout=self._log,
                    stderr=self._log,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
        except OSError as error:
            raise ReplayError(f"the process for vLLM's scheduler did not start: {error}") from None
        self._stack.callback(_end, self._child)
        return self._connection

    def _stop(self) -> None:
        self._connection = None
        self._stack.close()


class SchedulerProcess(VllmProcess):
    """`Schedulers` in a child process."""

    def __init__(self) -> None:
        super().__init__(f"{__package__}.schedulers:LocalSchedulers")

    def release(self) -> str:
        """The installed vLLM's version, or a `UserError` that says how to get vLLM."""
        from importlib import metadata  # slow to import, and most plans never ask

        try:
            version = metadata.version("vllm")
        except metadata.PackageNotFoundError:
            version = None
        if version is None or is_older(version, OLDEST_FOR_SANDBOX):
            found = f"{version} is too old" if version else "it is not installed"
            raise UserError(
                f"{found}. Run this where vLLM {OLDEST_FOR_SANDBOX} or later is, such as in your "
                "servers' image, or `pip install vllm`. It needs no GPU and no model"
            )
        return version

    def read_flags(self, text: str, engine: EngineDescription, block_size: int) -> ParsedFlags:
        """Parse flags for this engine, or raise a `UserError` that names a bad flag."""
        tried: ParsedFlags = self.call("read_flags", text, engine, block_size)
        return tried

    def replay(
        self, workload: Workload, setups: Sequence[Setup], progress: Callable[[float], None]
    ) -> list[Served]:
        """Serve the workload under each setup."""
        served: list[Served] = self.call("replay", workload, setups, progress=progress)
        return served


def _end(child: "subprocess.Popen[bytes]") -> None:
    with child, contextlib.suppress(ProcessLookupError):  # leaving closes the pipe, and waits
        os.killpg(child.pid, signal.SIGKILL)
