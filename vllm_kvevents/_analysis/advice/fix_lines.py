"""Decides which apps' breaks are one line of `check`."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping

from ..diagnosis.apps import Owner, PromptApp
from ..diagnosis.breaks import FoundBreak
from ..diagnosis.comparison import FIELD

_LEAST_SHARE = 1 / 3  # of a retrieval app's conversations, for a fault
_MOST_SHARE_OF_A_USER = 1 / 8  # of all requests
_MOST_LIFETIME_OF_A_USER = 1 / 3  # as a share of all requests
_LEAST_USERS = 3

Line = tuple[Owner | None, str | None]  # an app, and a kind of break that has a line of its own


def joined_lines(
    by_line: Mapping[Line, list[FoundBreak]], apps: Mapping[int, Owner]
) -> Iterator[tuple[list[FoundBreak], frozenset[Owner | None]]]:
    """Each line's breaks and apps. What look like untagged apps may be the users of one app.

    After a late join, the text that those users share may never have been seen. So all users of
    one model share a line. `apps` has the app of each request.
    """
    possible_users = _possible_users(apps)
    lines = [line for line in by_line if not _is_by_chance(line[0], by_line[line])]

    def place_of(line: Line) -> Hashable:
        costliest = by_line[line][0]
        return _family_of(line[0]), costliest.kind, (costliest.token or 0) // FIELD

    lines_at = Counter(map(place_of, lines))
    kinds_of = {line: {found.kind for found in by_line[line]} for line in lines}
    of_users = {line for line in lines if line[0] in possible_users}
    users_with = Counter(kind for line in of_users for kind in kinds_of[line])
    joined: defaultdict[Hashable, list[Line]] = defaultdict(list)
    for line in lines:
        owner, kind = line
        has_relatives = (_family_of(owner), kind) in by_line or lines_at[place_of(line)] > 1
        users_alike = max(users_with[own_kind] for own_kind in kinds_of[line])
        is_one_of_many = line in of_users and users_alike >= _LEAST_USERS
        if owner is not None and owner.tag is None and (has_relatives or is_one_of_many):
            joined[owner.model, kind, "users"].append(line)
        else:
            joined[line].append(line)
    for group in joined.values():
        owners = frozenset(owner for owner, kind in group if kind is None)
        yield [found for line in group for found in by_line[line]], owners


def _possible_users(apps: Mapping[int, Owner]) -> set[Owner]:
    """The apps that are too small, too short-lived or too little seen to be real apps for sure."""
    positions: defaultdict[Owner, list[int]] = defaultdict(list)
    for position, app in enumerate(apps.values()):
        positions[app].append(position)
    users = set()
    for app, own in positions.items():
        is_small = len(own) < _MOST_SHARE_OF_A_USER * len(apps)
        is_short_lived = own[-1] - own[0] < _MOST_LIFETIME_OF_A_USER * len(apps)
        is_unseen = isinstance(app, PromptApp) and not app.opening
        if is_small or is_short_lived or is_unseen:
            users.add(app)
    return users


def _family_of(owner: Owner | None) -> Owner | None:
    return owner.family if isinstance(owner, PromptApp) else owner


def _is_by_chance(owner: Owner | None, breaks: list[FoundBreak]) -> bool:
    """Whether only a few prompts of a retrieval app have had the same passage."""
    if owner is None or not owner.retrieves:
        return False
    return sum(found.requests for found in breaks) < _LEAST_SHARE * owner.totals.conversations
