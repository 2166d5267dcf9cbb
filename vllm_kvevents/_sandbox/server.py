"""A vLLM server as a child process, with a small HTTP client for it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from .._errors import UserError
from . import launch
from .real_model.gpus import DEFAULT_GPU

OFFLOAD_CONNECTOR = {
    "kv_connector": "SandboxOffloadConnector",
    "kv_connector_module_path": "vllm_kvevents._sandbox.offload_connector",
    "kv_role": "kv_both",
}

_START_SECONDS = 600
_STOP_SECONDS = 10
_opener_without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port() -> int:
    """A loopback port that is free now. Another process may take it before it is bound."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class VllmServer:
    """A server that starts at once, in its own process group. `stop` ends the whole group.

    Args:
        command: A command line of `vllm serve` that binds loopback.
        variables: The server's whole environment.
        port: The HTTP port, or None for a free one.
    """

    def __init__(
        self, command: Sequence[str], variables: Mapping[str, str], port: int | None = None
    ) -> None:
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by __exit__)
        self._stopped = False
        self._process = subprocess.Popen(
            [*command, "--port", str(self.port)],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()
        self._log.close()

    def log(self) -> str:
        """All that the server has written to standard output and standard error so far."""
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def wait_until_ready(self, waiting: Callable[[float], None] = lambda seconds: None) -> Self:
        """Wait until the server answers, or raise a `UserError` with the end of its log.

        `waiting` is called after each failed attempt, with the seconds waited so far.
        """
        started = time.monotonic()
        while self._process.poll() is None and time.monotonic() - started < _START_SECONDS:
            with contextlib.suppress(OSError):
                self.get("/health")
                return self
            waiting(time.monotonic() - started)
            time.sleep(0.25)
        last_lines = "\n".join(self.log().splitlines()[-40:])
        raise UserError(f"the server did not start. Its log ends:\n{last_lines}")

    def get(self, path: str) -> str:
        """The body of the reply to a GET of `path`."""
        with _opener_without_proxy.open(self.url + path, timeout=30) as response:
            return str(response.read().decode())

    def post(self, path: str, body: Any, headers: Mapping[str, str] | None = None) -> Any:
        """Send `body` as JSON and return the decoded reply, or None for an empty one."""
        headers = {"Content-Type": "application/json", **(headers or {})}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        with _opener_without_proxy.open(request, timeout=120) as response:
            return json.loads(response.read() or "null")

    def counter(self, name: str, label: str = "") -> int:
        """A counter of /metrics, summed over the series whose labels contain `label`."""
        lines = self.get("/metrics").splitlines()
        series = [line for line in lines if line.startswith(f"{name}_total{{") and label in line]
        if not series:
            raise LookupError(f"/metrics has no {name} {label}")
        return round(sum(float(line.rpartition(" ")[2]) for line in series))

    def stop(self, signum: int = signal.SIGTERM) -> None:
        """Send `signum` to the whole group, and kill what is left after a short wait."""
        if self._stopped:
            return
        self._stopped = True
        try:
            self._signal_group(signum)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_SECONDS)
        finally:  # also on a second Ctrl-C
            self._signal_group(signal.SIGKILL)
            self._process.wait()

    def _signal_group(self, signum: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signum)


class SandboxServer(VllmServer):
    """A `VllmServer` with the forward pass replaced.

    Args:
        flags: Flags for `vllm serve`.
        layout: One of `launch.LAYOUTS`.
        model: In place of a layout, a real model's name or folder.
        gpu: The GPU that the real model is built for.
        env: Variables to add to this process's environment.
        port: The HTTP port, or None for a free one.
    """

    def __init__(
        self,
        flags: Sequence[str],
        *,
        layout: str = "full",
        model: str | None = None,
        gpu: str = DEFAULT_GPU,
        env: Mapping[str, str] | None = None,
        port: int | None = None,
    ) -> None:
        launch.check_vllm()
        variables = launch.environment(layout, {**os.environ, **(env or {})}, model and gpu)
        super().__init__(launch.command(flags, model), variables, port)
