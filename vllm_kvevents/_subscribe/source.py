"""Where events come from."""

from dataclasses import KW_ONLY, dataclass
from urllib.parse import urlsplit


@dataclass(frozen=True)
class Source:
    """A server's URL, whose ranks are discovered, or one ZMQ endpoint.

    Example:
        Source("tcp://vllm-0:5557", replay="tcp://vllm-0:5657")

    Attributes:
        address: an http(s) URL, or a tcp, ipc or inproc endpoint.
        replay: the engine's replay endpoint. With a URL, it replaces the discovered one, and
            rank n adds n to its port.
        snapshot: the engine's snapshot endpoint, likewise.
        topic: keep only the messages whose topic starts with this.
        bind: bind the endpoint, for an engine that connects to its subscriber.

    Raises:
        ValueError: an address is malformed.
    """

    address: str
    _: KW_ONLY
    replay: str | None = None
    snapshot: str | None = None
    topic: str = ""
    bind: bool = False

    def __post_init__(self) -> None:
        if not is_url(self.address):
            check_endpoint(
                self.address, binding=self.bind, expected="an http(s) URL or a ZMQ endpoint"
            )
        elif not urlsplit(self.address).hostname:
            raise ValueError(f"{self.address!r} names no host")
        for endpoint in filter(None, (self.replay, self.snapshot)):
            # With a URL, a wildcard stands for the server's host.
            check_endpoint(endpoint, binding=is_url(self.address))


def is_url(address: str) -> bool:
    """Whether the address is a server's, and not a ZMQ endpoint."""
    return address.startswith(("http://", "https://"))


def check_endpoint(endpoint: str, *, binding: bool, expected: str = "a ZMQ endpoint") -> None:
    """Raise ValueError unless a socket could be bound, or else connected, to `endpoint`."""
    scheme, _, address = endpoint.partition("://")
    if scheme not in ("tcp", "ipc", "inproc") or not address:
        raise ValueError(f"{endpoint!r} is not {expected}, such as tcp://127.0.0.1:5557")
    host, _, port = address.rpartition(":")
    if scheme == "tcp" and not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(f"{endpoint!r} needs a host and a port")
    if scheme == "tcp" and host == "*" and not binding:
        raise ValueError(f"cannot connect to {endpoint!r}: put a host in place of *")
