"""Reads a `dns+http://` or `file:` source again and again, and reports the servers it lists."""

import json
import math
import os
import re
import socket
import stat
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from urllib.parse import urlsplit

import msgspec

from .addresses import DNS, FILE, file_path, split_addresses, tidy, with_brackets
from .shared import SharedState
from .source import Source, is_list, is_url

MAX_LISTED = 4096
_MAX_FILE_BYTES = 4 << 20
_MAX_LINE = 64 << 10
_COMMENT = re.compile(r"(^|\s)#.*")
_LOOKS_LIKE_JSON = re.compile(r'\s*(\{|\[\s*([]{"]|$))')  # unlike [::1]:8000
_NO_ADDRESS = (socket.EAI_NONAME, getattr(socket, "EAI_NODATA", socket.EAI_NONAME))
_INTERVAL_TIMEOUTS = 0.4
_MAX_INTERVAL_SECONDS = 2.0


class ListError(Exception):
    """The list cannot be read just now. The message names the cause."""


class NoAddressError(ListError):
    """The name has no address: the name is wrong, its DNS server errs, or no server is left."""


class _TargetGroup(msgspec.Struct):
    """An item of a Prometheus `file_sd` file."""

    targets: list[str] | None
    labels: dict[str, object] | None = None


def read_list(source: Source, known: Collection[str]) -> list[Source]:
    """The servers that a list names now.

    `known` are the addresses of the last reading. They show whether a file's last line is cut.
    """
    try:
        if source.address.startswith(DNS):
            return _look_up(source)
        return _read_file(source, known)
    except ValueError as error:
        raise ListError(str(error)) from None


def _look_up(source: Source) -> list[Source]:
    url = urlsplit(source.address)
    try:
        found = socket.getaddrinfo(url.hostname, url.port, type=socket.SOCK_STREAM)
    except OSError as error:
        if error.errno in _NO_ADDRESS:
            raise NoAddressError(f"{url.hostname} has no address") from None
        raise ListError(f"cannot look {url.hostname} up: {error.strerror or error}") from None
    # A dual-stack pod has an address in each family, and vLLM's `*` is IPv4 only.
    in_ipv4 = [info for info in found if info[0] == socket.AF_INET]
    hosts = sorted({str(info[4][0]) for info in in_ipv4 or found})
    _check_count(len(hosts))
    return [_member(source, f"http://{with_brackets(host)}:{url.port}{url.path}") for host in hosts]


def _read_file(source: Source, known: Collection[str]) -> list[Source]:
    text = _read_text(file_path(source.address))
    if not text.strip():
        raise ListError("the file is empty, as if half-written. To list no server, write []")
    if _LOOKS_LIKE_JSON.match(text):
        return _from_file_sd(source, text)
    members = _from_lines(source, text)
    if members and text[-1] not in "\r\n":
        last = members[-1].address
        if last not in known and any(_is_cut_from(last, address) for address in known):
            raise ListError("the file's last line is cut short, as if half-written")
    return members


def _read_text(path: str) -> str:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ListError("it is not a regular file")
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ListError(f"cannot read the file: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise ListError(f"the file has over {_MAX_FILE_BYTES:,} bytes")
    return data.decode(json.detect_encoding(data), errors="replace")


def _from_file_sd(source: Source, text: str) -> list[Source]:
    try:
        groups = msgspec.json.decode(text, type=list[_TargetGroup])
    except msgspec.ValidationError as error:
        raise ListError(f'the file is not a list of {{"targets": [...]}}: {error}') from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise ListError(f"the file is half-written, or is not JSON: {error}") from None
    _check_count(sum(len(group.targets or ()) for group in groups))
    members = []
    for group in groups:
        scheme = (group.labels or {}).get("__scheme__", "http")
        for target in group.targets or ():
            address = target if "://" in target else f"{scheme}://{target}"
            members.append(_member(source, address))
    return members


def _from_lines(source: Source, text: str) -> list[Source]:
    members: list[Source] = []
    for number, line in enumerate(text.splitlines(), 1):
        if len(line) > _MAX_LINE:
            raise ListError(f"line {number} has over {_MAX_LINE:,} characters")
        if re.match(r"---|\s*-\s", line):
            raise ListError("the file is YAML. Write file_sd as JSON, or one source to a line")
        try:
            for address in split_addresses(_COMMENT.sub("", line)):
                members.append(_member(source, address))
        except ValueError as error:
            raise ListError(f"line {number}: {error}") from None
        _check_count(len(members))
    return members


def _member(source: Source, typed: str) -> Source:
    """One of a list's sources, with the list's options."""
    address, login = tidy(typed, "http")
    if address.startswith(FILE):
        raise ValueError("a file cannot list another file")
    replay = source.replay
    snapshot = source.snapshot
    if not (is_url(address) or is_list(address)):
        # A ZMQ endpoint is not discovered, so put its host in place of each wildcard here.
        host = address.rpartition(":")[0] if address.startswith("tcp://") else "tcp://*"
        replay = replay and replay.replace("tcp://*", host)
        snapshot = snapshot and snapshot.replace("tcp://*", host)
    return replace(
        source, address=address, replay=replay, snapshot=snapshot, login=login or source.login
    )


def _is_cut_from(address: str, whole: str) -> bool:
    """Whether `address` is `whole` cut short, and not just another spelling of it."""
    return whole.startswith(address) and whole.removeprefix(address) not in ("/", "/v1")


def _check_count(count: int) -> None:
    if count > MAX_LISTED:
        raise ListError(f"it lists over {MAX_LISTED:,} sources. Share them among several processes")


class ListWatch:
    """Reads one list at intervals, and passes on its servers whenever they change.

    A server joins when one reading lists it, and leaves when two readings in a row do not.

    Args:
        source: the `dns+http://` or `file:` source.
        shared: what the subscriber's links and watches have in common.
        set_members: is called with the servers to follow, and may raise OSError or ValueError.
        is_gone: tells whether a server that is followed no longer answers.
    """

    def __init__(
        self,
        source: Source,
        shared: SharedState,
        set_members: Callable[[list[Source]], None],
        is_gone: Callable[[Source], bool],
    ) -> None:
        self.has_been_read = False
        self._source = source
        self._shared = shared
        self._set_members = set_members
        self._is_gone = is_gone
        self._interval = min(_INTERVAL_TIMEOUTS * shared.timeout, _MAX_INTERVAL_SECONDS)
        self._last_reading: list[Source] = []
        self._members: list[Source] | None = None  # as last passed on without an error
        self._reading: Future[list[Source]] | None = None
        self._started_at = -math.inf
        self._last_trouble: str | None = None
        shared.agenda.add(self)

    def pump(self, signalled: object, now: float) -> None:
        """Act on a reading that has ended, and start one if it is due."""
        agenda = self._shared.agenda
        if self._reading is not None and self._reading.done():
            reading = self._reading
            self._reading = None
            self._take(reading)
        if self._reading is None and now >= self._started_at + self._interval:
            known = {member.address for member in self._last_reading}
            self._reading = agenda.run_after(self, partial(read_list, self._source, known))
            self._started_at = now
        if self._reading is None:
            agenda.run_by(self, self._started_at + self._interval)
        elif now < self._started_at + self._shared.timeout:
            agenda.run_by(self, self._started_at + self._shared.timeout)
        else:
            self._keep_list(f"reading it takes over {self._shared.timeout:g} s")

    def leave(self, reason: str) -> None:
        """Stop for good. The servers that no other source names leave too."""
        self._shared.agenda.remove(self)
        self._set_members([])

    def _take(self, reading: Future[list[Source]]) -> None:
        try:
            listed = reading.result()
        except NoAddressError as error:
            # The DNS server may be at fault, or the service may be scaled to zero. So keep the
            # servers that still answer, and let the others go.
            self._last_reading = [
                server for server in self._last_reading if not self._is_gone(server)
            ]
            self._pass_on(self._last_reading)
            self._keep_list(str(error))
            return
        except (ListError, OSError) as error:
            self._keep_list(str(error))
            return
        self.has_been_read = True
        members = list(dict.fromkeys([*listed, *self._last_reading]))
        self._last_reading = listed
        trouble = self._pass_on(members)
        if trouble is not None:
            self._report(trouble)
        else:
            self._last_trouble = None
            self._shared.settle(self._source.address, f"it lists {_sources(len(listed))} now")

    def _pass_on(self, members: list[Source]) -> str | None:
        """Pass on changed members. Returns why some cannot be followed, or None if all can."""
        if members != self._members:
            self._members = None
            try:
                self._set_members(members)
            except (OSError, ValueError) as error:
                return f"not all of its servers are followed: {error}"
            self._members = members
        return None

    def _keep_list(self, cause: str) -> None:
        count = len(self._last_reading)
        outcome = f"Keeping the last list, of {_sources(count)}" if count else "Trying again"
        self._report(f"{cause}. {outcome}")

    def _report(self, trouble: str) -> None:
        if trouble != self._last_trouble:
            self._last_trouble = trouble
            self._shared.report(self._source.address, trouble)


def _sources(count: int) -> str:
    return "1 source" if count == 1 else f"{count:,} sources"
