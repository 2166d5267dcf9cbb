"""What a gateway before a server wants to see. No message from here repeats a secret."""

import base64
import os
import re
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
