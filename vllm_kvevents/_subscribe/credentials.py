"""What a gateway before a server wants to see. No message from here repeats a secret."""

import base64
import os
import re
from http import HTTPStatus
from urllib.parse import unquote_to_bytes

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
    """The likely reason why a server or its gateway gave this status, and not the reply."""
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
        # The path is left out, because people do put the token itself in its place.
        raise ValueError(f"cannot read the bearer token's file: {error.strerror}") from None


def _bearer(text: str, origin: str) -> str:
    found = re.fullmatch(r"\s*(?:(?i:bearer) +)?([!-~]+)\s*", text)
    if found is None or len(text) > _MAX_TOKEN_BYTES:
        raise ValueError(f"{origin} must hold one token, in ASCII with no spaces")
    return f"Bearer {found[1]}"
