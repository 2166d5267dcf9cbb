"""Where events come from."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from urllib.parse import urlsplit

from .addresses import DNS, FILE, file_path, identity, split_addresses, tidy


@dataclass(frozen=True)
class Source:
    """A server's URL, whose ranks are discovered, one ZMQ endpoint, or a list of servers.

    Example:
        Source("tcp://vllm-0:5557", replay="tcp://vllm-0:5657")
        Source("dns+http://vllm.default.svc:8000")

    Attributes:
        address: an http(s) URL or `host:port`; a tcp, ipc or inproc endpoint; or a list, which
            is `dns+http://NAME:PORT` or `file:PATH`. The other attributes of a list apply to each
            of its servers.
        replay: the engine's replay endpoint. With a URL, this replaces the discovered endpoint.
            Rank n then adds n to the port, and a `*` stands for the server's host.
        snapshot: the engine's snapshot endpoint, with the same rules as `replay`.
        topic: keep only the messages whose topic starts with this.
        bind: bind the endpoint, for an engine that connects to its subscriber.
        bearer_token_file: a file with the token for a server behind a gateway. The file is read
            at each use.
        login: `user:password` for a server behind a gateway. A login in the URL is moved here.

    Raises:
        ValueError: an address is malformed.
    """

    address: str
    _: KW_ONLY
    replay: str | None = None
    snapshot: str | None = None
    topic: str = ""
    bind: bool = False
    bearer_token_file: str | None = None
    login: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        address, login = tidy(self.address, "http")
        object.__setattr__(self, "address", address)
        object.__setattr__(self, "login", login or self.login)
        _check_address(address, binding=self.bind)
        for name in ("replay", "snapshot"):
            if getattr(self, name):
                endpoint = tidy(getattr(self, name), "tcp").address
                object.__setattr__(self, name, endpoint)
                check_endpoint(endpoint, binding=is_url(address) or is_list(address))
                if is_list(address) and not endpoint.startswith("tcp://*:"):
                    raise ValueError(
                        f"each server of {address} has a {name} endpoint of its own: "
                        "write it as tcp://*:PORT"
                    )


Sources = str | Source | Iterable[str | Source]


def as_sources(given: Sources) -> list[Source]:
    """A `Source` for each address. One text may hold several, with commas between them."""
    if isinstance(given, str | Source):
        given = [given]
    sources: list[Source] = []
    for item in given:
        if isinstance(item, str):
            sources += map(Source, split_addresses(item))
        else:
            sources.append(item)
    return sources


def distinct_addresses(sources: Iterable[Source]) -> list[str]:
    """The addresses under which the sources are followed: the first spelling of each."""
    first: dict[str, str] = {}
    for source in sources:
        first.setdefault(identity(source.address), source.address)
    return list(first.values())


def is_url(address: str) -> bool:
    """Whether the address is the URL of one server, and not a ZMQ endpoint or a list."""
    return address.startswith(("http://", "https://"))


def is_list(address: str) -> bool:
    """Whether the address names a list of servers that may change."""
    return address.startswith((DNS, FILE))


def check_endpoint(endpoint: str, *, binding: bool, expected: str = "a ZMQ endpoint") -> None:
    """Raise ValueError unless a socket could bind `endpoint`, or if not `binding`, connect."""
    scheme, _, address = endpoint.partition("://")
    if scheme not in ("tcp", "ipc", "inproc") or not address:
        raise ValueError(f"{endpoint!r} is not {expected}, such as tcp://127.0.0.1:5557")
    host, _, port = address.rpartition(":")
    if scheme == "tcp" and not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(f"{endpoint!r} needs a host and a port")
    if scheme == "tcp" and host == "*" and not binding:
        raise ValueError(f"cannot connect to {endpoint!r}: put a host in place of *")


def _check_address(address: str, *, binding: bool) -> None:
    if address.startswith(FILE):
        if not file_path(address):
            raise ValueError(f"{address!r} names no file")
    elif is_url(address) or address.startswith(DNS):
        _check_url(address)
    else:
        expected = f"an http(s) URL, HOST:PORT, {DNS}NAME:PORT, {FILE}PATH or a ZMQ endpoint"
        check_endpoint(address, binding=binding, expected=expected)


def _check_url(address: str) -> None:
    try:
        url = urlsplit(address)
        port = url.port
    except ValueError:
        # Leave the bad port out of the message. In `http://user:password`, it is a password.
        up_to_port = address.rpartition(":")[0] if address.count(":") > 1 else address
        raise ValueError(
            f"the address that starts with {up_to_port!r} needs a host and a port up to 65535"
        ) from None
    if not url.hostname:
        raise ValueError(f"{address!r} names no host")
    if not address.isprintable() or " " in address or "," in url.netloc:
        raise ValueError(f"{address!r} is not one URL")
    if port == 0 or (port is None and address.startswith(DNS)):
        raise ValueError(f"{address!r} needs the servers' HTTP port, such as :8000")
