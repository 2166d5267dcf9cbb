"""HTTP requests to a server, with the credentials that a gateway in front of it may want.

A request has one deadline. urllib is not used, because its timeout starts anew with each byte
that arrives. No error message from this module repeats a secret.
"""

import base64
import functools
import http.client
import io
import os
import re
import socket
import ssl
import time
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes, urljoin, urlsplit

from .source import Source

TOKEN_VARIABLE = "KVEVENTS_BEARER_TOKEN"
TOKEN_FILE_VARIABLE = "KVEVENTS_BEARER_TOKEN_FILE"
_MAX_TOKEN_BYTES = 16 << 10


def authorization(server: Source) -> str | None:
    """The value of the Authorization header, if there is one to send.

    Raises:
        ValueError: the token cannot be read or is malformed.
    """
    if server.login:
        login = server.login if ":" in server.login else server.login + ":"
        return "Basic " + base64.b64encode(unquote_to_bytes(login)).decode()
    path = server.bearer_token_file or os.environ.get(TOKEN_FILE_VARIABLE)
    if path:
        return _bearer(_read_token(path), "the bearer token's file")
    if os.environ.get(TOKEN_VARIABLE):
        return _bearer(os.environ[TOKEN_VARIABLE], TOKEN_VARIABLE)
    return None


def cause_of_status(status: int, *, sent_credentials: bool) -> str:
    """The likely reason why a server or its gateway answered with this error status."""
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        if sent_credentials:
            return "The token or password was refused"
        return f"It wants authentication: set {TOKEN_VARIABLE} or {TOKEN_FILE_VARIABLE}"
    if status == HTTPStatus.NOT_FOUND:
        return "It is no vLLM server, or a gateway does not pass that path on"
    if status == HTTPStatus.SERVICE_UNAVAILABLE:
        return "The server is unavailable: it is starting, stopping or overloaded"
    if status in (HTTPStatus.BAD_GATEWAY, HTTPStatus.GATEWAY_TIMEOUT):
        return "A gateway cannot reach the server"
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return "A gateway limits the rate of requests"
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return "The server failed: see its log"
    if status >= HTTPStatus.BAD_REQUEST:
        return "The server or a gateway refuses the request"
    return "It does not lead to vLLM's reply"


def _read_token(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read(_MAX_TOKEN_BYTES + 1)
    except OSError as error:
        # The path is left out, because people do give the token itself as the path.
        raise ValueError(f"cannot read the bearer token's file: {error.strerror}") from None


def _bearer(text: str, origin: str) -> str:
    found = re.fullmatch(r"\s*(?:(?i:bearer) +)?([!-~]+)\s*", text)
    if found is None or len(text) > _MAX_TOKEN_BYTES:
        raise ValueError(f"{origin} must hold one token, in ASCII with no spaces")
    return f"Bearer {found[1]}"


_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)


class HttpReply(NamedTuple):
    """A status, the start of the body, and where a redirect leads."""

    status: int
    body: bytes
    location: str | None


def fetch(
    url: str, authorization: str | None, timeout: float, max_bytes: int, json: bytes | None = None
) -> HttpReply:
    """GET `url`, or POST `json` to it, within `timeout` seconds and through no proxy.

    Redirects are followed, but `authorization` and `json` go only to the URL's own scheme, host
    and port.

    Raises:
        OSError: the server cannot be reached. TimeoutError if the time is up.
        http.client.HTTPException: the reply is not HTTP.
    """
    deadline = time.monotonic() + timeout
    origin = urlsplit(url)[:2]  # the scheme, host and port
    for _ in range(_MAX_REDIRECTS):
        headers = {}
        if authorization and urlsplit(url)[:2] == origin:
            headers["Authorization"] = authorization
        reply = _fetch_once(url, headers, json, deadline, max_bytes)
        if reply.status not in _REDIRECTS or reply.location is None:
            break
        url = urljoin(url, reply.location)
        if json is not None and urlsplit(url)[:2] != origin:
            break
    return reply


def _fetch_once(
    url: str, headers: dict[str, str], json: bytes | None, deadline: float, max_bytes: int
) -> HttpReply:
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
        method = "GET" if json is None else "POST"
        connection.request(method, target, json, headers)
        reader: Any = _DeadlineReader(connection.sock, deadline)
        with http.client.HTTPResponse(reader) as response:
            # A ZMQ port sends a few bytes and then waits, so its first line would never end.
            if response.fp.peek(1)[:1] not in (b"H", b""):
                raise http.client.HTTPException
            response.begin()
            body = response.read(max_bytes) if response.status == 200 else b""
            return HttpReply(response.status, body, response.getheader("Location"))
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
