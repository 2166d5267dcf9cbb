"""The sources that are followed. Each is followed once, while the caller or a list names it."""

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

_CALLER = ""  # in `named_by`, stands for the subscriber's caller
# How long a new source may take to answer, as a multiple of the subscriber's timeout.
_RESUME_TIMEOUTS = 2


@dataclass
class _FollowedSource:
    source: Source
    follower: EndpointLink | ServerWatch | ListWatch
    named_by: set[str]  # the address of each list that names the source, and perhaps `_CALLER`


class Roster:
    """Starts and stops the link or the watch of each source."""

    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self._entries: dict[str, _FollowedSource] = {}  # by the identity of the address
        # A stream that continues from an earlier subscriber keeps the name that it had there, even
        # if its source is now spelt differently.
        self._earlier_names = {
            identity(stream.source): stream.source for stream in shared.positions
        }
        self._resume_until = time.monotonic() + _RESUME_TIMEOUTS * shared.timeout
        if shared.positions:
            shared.agenda.add(self)

    def add(self, sources: Iterable[Source]) -> None:
        """Follow each source that is not followed yet. On an error, no source is added."""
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
        new_keys = [key for key in wanted if not self._is_named_by(key, _CALLER)]
        try:
            for key, source in wanted.items():
                self._claim(key, source, _CALLER)
        except BaseException:
            for key in new_keys:
                self._release(key, _CALLER)
            raise

    def remove(self, sources: Iterable[Source]) -> None:
        """Undo `add` for each source. On an error, no source is removed."""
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
        if entry is None or not isinstance(entry.follower, ServerWatch):
            return None
        return entry.follower.server

    def pump(self, signalled: object, now: float) -> None:
        """Let go of the earlier subscriber's streams that have turned out to be gone."""
        shared = self._shared
        followers = [entry.follower for entry in self._entries.values()]
        lists = [follower for follower in followers if isinstance(follower, ListWatch)]
        lists_are_read = all(watch.has_been_read for watch in lists)
        if now >= self._resume_until and lists_are_read:
            # If a source has shown its streams and a stream has not resumed, that stream is gone.
            heard = {link.name for link in shared.all_links() if link.streams()}
            for stream in list(shared.positions):
                if identity(stream.source) not in self._entries or stream.source in heard:
                    del shared.positions[stream]
                    shared.emit(Gap(stream, None, "it is no longer among the sources", left=True))
        if shared.positions:
            shared.agenda.run_by(self, now + shared.timeout)

    def _set_members(self, list_address: str, members: list[Source]) -> None:
        """Follow as many of a list's servers as possible. Then raise the first error, if any."""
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
        """Note that `named_by` names the source, and start following the source if it is new."""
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
        """Undo `_claim`, and stop following the source if nothing else names it."""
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
