"""Addresses as people type them. No error message from this module repeats a password."""

import contextlib
import ipaddress
import os
import re
from typing import NamedTuple
from urllib.parse import urlsplit

DNS = "dns+http://"
FILE = "file:"

_SCHEME = re.compile(r"[a-z][a-z0-9+]*://", re.IGNORECASE)
_NAMES_A_PATH = re.compile(r"file:(?!\d+$)|ipc://|inproc://", re.IGNORECASE)
# `user:password@`, but not `host:port`. The password may hold commas, spaces and slashes.
_LOGIN = r"[^\s,@/:\[]*:(?!//|\d+[\s,/?#])(?:(?!://)[^@])*@"
_NETWORK_ADDRESS = re.compile(rf"(?:{_SCHEME.pattern})?(?:{_LOGIN})?[^\s,]+", re.IGNORECASE)
# A path may hold spaces and commas, so it ends only at a comma that another address follows.
_END_OF_PATH = re.compile(r",(?=[^,]*:)|,\s*$|\n|$")
_SEPARATORS = re.compile(r"[\s,]*")
_PASTED_ROUTE = re.compile(
    r"/(v1/((chat/)?completions|embeddings|messages|models|responses)"
    r"|docs|health|kv_event_sources|metrics|ping|version)/*$",
    re.IGNORECASE,
)


class Tidied(NamedTuple):
    """An address without its login, and the login as `user:password`."""

    address: str
    login: str | None = None


def split_addresses(text: str) -> list[str]:
    """The addresses in a text that separates them with commas or spaces."""
    addresses: list[str] = []
    while True:
        text = _SEPARATORS.sub("", text, count=1)
        if not text:
            return addresses
        if _NAMES_A_PATH.match(text):
            end = next(_END_OF_PATH.finditer(text)).start()
        else:
            text = _without_inner_spaces(text)
            end = next(_NETWORK_ADDRESS.finditer(text)).end()
        addresses.append(text[:end])
        text = text[end:]


def tidy(typed: str, default_scheme: str) -> Tidied:
    """The address with a lower-case scheme, and no stray spaces, login, query or pasted route."""
    text = typed.strip()
    path_scheme = _NAMES_A_PATH.match(text)
    if path_scheme:
        return Tidied(path_scheme[0].lower() + text[path_scheme.end() :].strip())
    text = _without_inner_spaces(text)
    written_scheme = _SCHEME.match(text)
    if written_scheme:
        scheme = written_scheme[0].lower()
        text = text[written_scheme.end() :]
    else:
        scheme = f"{default_scheme}://"
    login, rest = _split_login(text)
    if "http" in scheme:
        without_query = re.split(r"[?#]", rest)[0]
        rest = _PASTED_ROUTE.sub("", without_query)
    if not written_scheme and not re.match(r"[^/]+:\d+(/|$)", rest):
        return Tidied(rest, login)  # not host:port, so there is no telling what was meant
    return Tidied(scheme + rest, login)


def identity(address: str) -> str:
    """A key that is equal for all spellings of a tidied address. No host name is looked up."""
    if address.startswith(FILE):
        return FILE + os.path.abspath(file_path(address))
    if address.startswith("ipc://") and not address.startswith("ipc://@"):
        return "ipc://" + os.path.abspath(address.removeprefix("ipc://"))
    if address.startswith("tcp://"):
        host, _, port = address.removeprefix("tcp://").rpartition(":")
        return f"tcp://{_host_identity(host.strip('[]'))}:{port.lstrip('0')}"
    if address.startswith(("ipc://", "inproc://")):
        return address
    url = urlsplit(server_root(address))
    default_port = 443 if url.scheme == "https" else 80
    host = _host_identity(url.hostname or "")
    return f"{url.scheme}://{host}:{url.port or default_port}{url.path}"


def without_passwords(message: str) -> str:
    """The message without the login of any URL. Use it on messages that repeat a user's input."""
    return re.sub(r"(?i)(https?:/+)\S*@", r"\1", message)


def server_root(url: str) -> str:
    """The URL to which vLLM's routes are added."""
    return re.sub(r"(/v1)?/*$", "", url, count=1, flags=re.IGNORECASE)


def file_path(address: str) -> str:
    """The path in a `file:` address."""
    return os.path.expanduser(address.removeprefix(FILE).removeprefix("//"))


def with_brackets(host: str) -> str:
    """The host as written in an address: an IPv6 address goes in brackets."""
    return f"[{host}]" if ":" in host else host


def _without_inner_spaces(text: str) -> str:
    """Drop the spaces beside the colons of the first host and port."""
    found = re.match(r"(?:([\w+]+) *:// *)?([^\s,:/@]+) *: *(?=\d)", text)
    if found is None:
        return text
    scheme = f"{found[1]}://" if found[1] else ""
    return f"{scheme}{found[2]}:{text[found.end() :]}"


def _split_login(text: str) -> tuple[str | None, str]:
    """The `user:password`, if any, and the rest of an address that has no scheme."""
    login, at_sign, rest = text.rpartition("@")
    if not at_sign or re.match(r"[^:@]*[/?#]", login):  # any @ is in the path or the query
        return None, text
    if re.match(r"[^@]*?:\d+[/?#]", login):
        raise ValueError(
            "an address has an @ that may or may not end a password. "
            "Write / in a password as %2F, and @ in a path as %40"
        )
    return login, rest


def _host_identity(host: str) -> str:
    host = host.lower().rstrip(".")
    with contextlib.suppress(ValueError):
        host = str(ipaddress.ip_address(host))
    return "127.0.0.1" if host == "localhost" else host
