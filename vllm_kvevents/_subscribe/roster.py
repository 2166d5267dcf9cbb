"""Which sources are followed: each once, for as long as the caller or a list names it."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

from ..updates import Gap
from .addresses import identity
from .discovery import ServerWatch
from .link import EndpointLink
from .lists import ListWatch
from .shared import PER_STREAM, SharedState
from .source import Source, is_list, is_url

_CALLER = ""  # stands where a list's address would
_RESUME_TIMEOUTS = 2


@dataclass
class _FollowedSource:
    source: Source
    follower: EndpointLink | ServerWatch | ListWatch
    named_by: set[str]


class Roster:
    """Starts and stops the link or the watch of each source."""

    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self._entries: dict[str, _FollowedSource] = {}  # under the identities of their addresses
        # A stream that goes on from an earlier subscriber keeps its name, however it is spelt now.
        self._earlier_names = {identity(each.source): each.source for each in shared.positions}
        self._resume_until = time.monotonic() + _RESUME_TIMEOUTS * shared.timeout
        if shared.positions:
            shared.agenda.add(self)

    def add(self, sources: Iterable[Source]) -> None:
        """Follow those of the sources that are not followed yet. On an error, none is added."""
        wanted: dict[str, Source] = {}
        for source in sources:
            key = identity(source.address)
            entry = self._entries.get(key)
            first = wanted.setdefault(key, source if entry is None else entry.source)
            if replace(source, address=first.address, login=first.login) != first:
                raise ValueError(
                    f"give each address once: {source.address} repeats {first.address}, "
                    "with other options"
                )
            if source.login and not first.login:
                wanted[key] = replace(first, login=source.login)
        self._check_descriptors(wanted)
        self._shared.joining_until = time.monotonic() + _RESUME_TIMEOUTS * self._shared.timeout
        is_new = [key for key in wanted if not self._is_named_by(key, _CALLER)]
        try:
            for key, source in wanted.items():
                self._claim(key, source, _CALLER)
        except BaseException:
            for key in is_new:
                self._release(key, _CALLER)
            raise

    def remove(self, sources: Iterable[Source]) -> None:
        """Take back what `add` did. On an error, none is removed."""
        addresses = {identity(source.address): source.address for source in sources}
        for key, address in addresses.items():
            if key not in self._entries:
                raise ValueError(f"{address} is not followed")
            if not self._is_named_by(key, _CALLER):
                raise ValueError(f"{address} comes from {min(self._entries[key].named_by)}")
        for key in addresses:
            self._release(key, _CALLER)

    def servers(self) -> list[Source]:
        """The servers that are followed by their URLs, each with its login."""
        followers = (entry.follower for entry in self._entries.values())
        return [follower.server for follower in followers if isinstance(follower, ServerWatch)]

    def server_at(self, address: str) -> Source | None:
        """The server that is followed under this URL, with its login. Any thread may ask."""
        entry = self._entries.get(identity(address))
        return entry.follower.server if entry and isinstance(entry.follower, ServerWatch) else None

    def pump(self, signalled: object, now: float) -> None:
        """Let go of the earlier subscriber's streams that have turned out to be gone."""
        shared = self._shared
        followers = [entry.follower for entry in self._entries.values()]
        lists_are_read = all(
            each.has_been_read for each in followers if isinstance(each, ListWatch)
        )
        if now >= self._resume_until and lists_are_read:
            links = [link for each in shared.links.values() for link in each]
            heard = {link.name for link in links if link.streams()}
            for stream in list(shared.positions):
                if identity(stream.source) not in self._entries or stream.source in heard:
                    del shared.positions[stream]
                    shared.emit(Gap(stream, None, "it is no longer among the sources", left=True))
        if shared.positions:
            shared.agenda.run_by(self, now + shared.timeout)

    def _set_members(self, list_address: str, members: list[Source]) -> None:
        """Follow all of a list's servers that can be. Then raise the first error, if any."""
        wanted: dict[str, Source] = {}
        for member in members:
            wanted.setdefault(identity(member.address), member)
        for key in self._entries.keys() - wanted.keys():
            self._release(key, list_address)
        errors = []
        try:
            self._check_descriptors(wanted)
        except OSError as error:
            errors.append(error)
        for key, member in wanted.items():
            try:
                self._claim(key, member, list_address)
            except OSError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _is_gone(self, source: Source) -> bool:
        entry = self._entries.get(identity(source.address))
        if entry is None or isinstance(entry.follower, ListWatch):
            return True
        return entry.follower.is_gone(time.monotonic())

    def _is_named_by(self, key: str, name: str) -> bool:
        return key in self._entries and name in self._entries[key].named_by

    def _check_descriptors(self, wanted: dict[str, Source]) -> None:
        new = [source for key, source in wanted.items() if key not in self._entries]
        self._shared.descriptors.check(sum(map(_descriptors, new)))

    def _claim(self, key: str, source: Source, named_by: str) -> None:
        entry = self._entries.get(key)
        if entry is None:
            source = replace(source, address=self._earlier_names.get(key, source.address))
            self._entries[key] = _FollowedSource(source, self._start(source), {named_by})
            return
        entry.named_by.add(named_by)
        if source.login and isinstance(entry.follower, ServerWatch):
            entry.follower.server = replace(entry.source, login=source.login)

    def _start(self, source: Source) -> EndpointLink | ServerWatch | ListWatch:
        shared = self._shared
        if is_list(source.address):
            set_members = partial(self._set_members, source.address)
            return ListWatch(source, shared, set_members, self._is_gone)
        shared.descriptors.reserve(_descriptors(source))
        if is_url(source.address):
            return ServerWatch(source, shared)
        try:
            return EndpointLink(source.address, source, shared, time.monotonic())
        except OSError:
            shared.descriptors.reserve(-_descriptors(source))
            raise

    def _release(self, key: str, named_by: str) -> None:
        if not self._is_named_by(key, named_by):
            return
        entry = self._entries[key]
        entry.named_by.remove(named_by)
        if entry.named_by:
            return
        del self._entries[key]
        reason = "it was removed" if named_by == _CALLER else f"it has left {named_by}"
        entry.follower.leave(reason)
        self._shared.descriptors.reserve(-_descriptors(entry.source))
        self._shared.settle(entry.source.address, f"no longer followed: {reason}")


def _descriptors(source: Source) -> int:
    return 0 if is_list(source.address) else PER_STREAM
