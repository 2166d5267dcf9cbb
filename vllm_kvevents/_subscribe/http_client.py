"""One HTTP request with one deadline. urllib's timeout starts anew with each byte that arrives."""

import functools
import http.client
import io
import socket
import ssl
import time
from typing import Any, NamedTuple
from urllib.parse import urljoin, urlsplit

_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)


class Reply(NamedTuple):
    """A status, the start of the body, and where a redirect leads."""

    status: int
    body: bytes
    location: str | None


def fetch(
    url: str, authorization: str | None, timeout: float, max_bytes: int, json: bytes | None = None
) -> Reply:
    """GET `url`, or POST `json` to it, within `timeout` seconds and through no proxy.

    Redirects are followed, but `authorization` and `json` go only to the URL's own scheme, host
    and port.

    Raises:
        OSError: the server cannot be reached. TimeoutError if the time is up.
        http.client.HTTPException: the reply is not HTTP.
    """
    deadline = time.monotonic() + timeout
    origin = urlsplit(url)[:2]
    for _ in range(_MAX_REDIRECTS):
        is_trusted = authorization and urlsplit(url)[:2] == origin
        headers = {"Authorization": authorization or ""} if is_trusted else {}
        reply = _fetch_once(url, headers, json, deadline, max_bytes)
        if reply.status not in _REDIRECTS or reply.location is None:
            break
        url = urljoin(url, reply.location)
        if json is not None and urlsplit(url)[:2] != origin:
            break
    return reply


def _fetch_once(
    url: str, headers: dict[str, str], json: bytes | None, deadline: float, max_bytes: int
) -> Reply:
    parts = urlsplit(url)
    connection: http.client.HTTPConnection
    if parts.scheme == "https":
        connection = http.client.HTTPSConnection(parts.netloc, context=_tls_context())
    else:
        connection = http.client.HTTPConnection(parts.netloc)
    connection.timeout = _seconds_until(deadline)
    target = parts._replace(scheme="", netloc="", fragment="").geturl()
    try:
        headers = {**headers, "Connection": "close"}
        if json is not None:
            headers["Content-Type"] = "application/json"
        connection.request("GET" if json is None else "POST", target, json, headers)
        reader: Any = _DeadlineReader(connection.sock, deadline)
        with http.client.HTTPResponse(reader) as response:
            # A ZMQ port sends a few bytes and then waits, so its first line would never end.
            if response.fp.peek(1)[:1] not in (b"H", b""):
                raise http.client.HTTPException
            response.begin()
            body = response.read(max_bytes) if response.status == 200 else b""
            return Reply(response.status, body, response.getheader("Location"))
    finally:
        connection.close()


class _DeadlineReader(io.RawIOBase):
    """Stands in for the socket from which an `HTTPResponse` reads."""

    def __init__(self, connection: socket.socket, deadline: float) -> None:
        self._connection = connection
        self._deadline = deadline

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._connection.settimeout(_seconds_until(self._deadline))
        return self._connection.recv_into(buffer)


def _seconds_until(deadline: float) -> float:
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        raise TimeoutError("timed out")
    return seconds


@functools.cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()  # loading the certificates takes tens of milliseconds
