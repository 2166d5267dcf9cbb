"""Decides which apps' breaks are one line of `check`."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from ..diagnosis.apps import Family, Owner, PromptApp
from ..diagnosis.breaks import FoundBreak
from ..diagnosis.comparison import FIELD

_LEAST_SHARE = 1 / 3  # of a retrieval app's conversations, for a fault
_MOST_SHARE_OF_A_USER = 1 / 8  # of all requests
_MOST_LIFETIME_OF_A_USER = 1 / 3  # as a share of all requests
_MOST_TOKENS_OF_A_USER = 512  # prompts that share more text are an app of their own
_LEAST_USERS = 3
_MANY_USERS = 6  # more than `check` lists fixes for

Line = tuple[Owner | None, str | None]  # an app, and a kind of break that has a line of its own


def joined_lines(
    by_line: Mapping[Line, list[FoundBreak]], apps: Mapping[int, Owner]
) -> Iterator[tuple[list[FoundBreak], frozenset[Owner | None]]]:
    """Each line's breaks and apps. What look like untagged apps may be the users of one app.

    `apps` has the app of each request.
    """
    by_line = {line: found for line, found in by_line.items() if not _is_by_chance(line[0], found)}
    minor_apps = _minor_apps(apps)
    groups = _join_older_conversations(_join_relatives(by_line, minor_apps), by_line, minor_apps)
    for group in _join_strangers(groups, by_line, minor_apps):
        owners = frozenset(owner for owner, kind in group if kind is None)
        yield [found for line in group for found in by_line[line]], owners


def _join_relatives(
    by_line: Mapping[Line, list[FoundBreak]], minor_apps: set[Owner]
) -> list[list[Line]]:
    """Join the lines of one family's users."""
    lines_at = Counter((_family_of(line[0]), _place_of(found)) for line, found in by_line.items())
    kinds_of_users = {
        line: {found.kind for found in breaks}
        for line, breaks in by_line.items()
        if line[0] in minor_apps or _is_unseen(line[0])
    }
    users_with = Counter(
        (_family_of(line[0]), kind) for line, kinds in kinds_of_users.items() for kind in kinds
    )
    groups: defaultdict[Line, list[Line]] = defaultdict(list)
    for line, breaks in by_line.items():
        owner, kind_apart = line
        family = _family_of(owner)
        has_relatives = (family, kind_apart) in by_line or lines_at[family, _place_of(breaks)] > 1
        users_alike = (users_with[family, kind] for kind in kinds_of_users.get(line, ()))
        is_a_user = has_relatives or max(users_alike, default=0) >= _LEAST_USERS
        groups[(family, kind_apart) if is_a_user else line].append(line)
    return list(groups.values())


def _join_older_conversations(
    groups: list[list[Line]], by_line: Mapping[Line, list[FoundBreak]], minor_apps: set[Owner]
) -> list[list[Line]]:
    """A conversation from before a late join shows too little of its text to have a family.

    Its line joins the costliest family that has its kind of break.
    """
    group_with: dict[Hashable, list[Line]] = {}  # by the model and the kind
    for group in groups:
        for line in group:
            owner = line[0]
            if isinstance(owner, Family):
                for found in by_line[line]:
                    group_with.setdefault((owner.model, found.kind), group)
    others = []
    for group in groups:
        owner = group[0][0]
        family_group = None
        if len(group) == 1 and owner is not None and _is_older_conversation(owner, minor_apps):
            family_group = group_with.get((owner.model, by_line[group[0]][0].kind))
        if family_group is None:
            others.append(group)
        else:
            family_group += group
    return others


def _is_older_conversation(owner: Owner, minor_apps: set[Owner]) -> bool:
    if not isinstance(owner, PromptApp) or owner.tag is not None:
        return False
    return owner.totals.conversations < _LEAST_USERS and owner in minor_apps and _is_unseen(owner)


def _join_strangers(
    groups: list[list[Line]], by_line: Mapping[Line, list[FoundBreak]], minor_apps: set[Owner]
) -> list[list[Line]]:
    """Join users whose shared text was never seen, as may happen after a late join.

    A fleet also has small apps, and apps whose openings always hit. Such apps are taken for users
    only if several first break at one place, or if many have one kind of break.
    """
    all_signs = [_signs_of(group, by_line, minor_apps) for group in groups]
    groups_at = Counter(place for signs in all_signs for place in signs.places_of_users)
    groups_with = Counter(kind for signs in all_signs for kind in signs.kinds_of_minor_apps)
    joined: defaultdict[Hashable, list[Line]] = defaultdict(list)
    for index, (group, signs) in enumerate(zip(groups, all_signs, strict=True)):
        owner, kind_apart = group[0]
        places = signs.places_of_users | signs.places_of_families
        is_among_users = any(groups_at[place] >= _LEAST_USERS for place in places)
        is_one_of_many = any(groups_with[kind] >= _MANY_USERS for kind in signs.kinds_of_minor_apps)
        is_a_user = is_among_users or is_one_of_many
        joined[(owner.model, kind_apart) if owner and is_a_user else index] += group
    return list(joined.values())


class _UserSigns(NamedTuple):
    """What a group of lines may have in common with other users. A place is a first break's.

    Attributes:
        kinds_of_minor_apps: the kinds of those apps' breaks.
        places_of_users: the places of the apps that are minor, or whose openings are unseen.
        places_of_families: the places of the families that share so little that they may be users.
    """

    kinds_of_minor_apps: set[str]
    places_of_users: set[int]
    places_of_families: set[int]


def _signs_of(
    group: list[Line], by_line: Mapping[Line, list[FoundBreak]], minor_apps: set[Owner]
) -> _UserSigns:
    signs = _UserSigns(set(), set(), set())
    for line in group:
        owner, breaks = line[0], by_line[line]
        if owner is None or owner.tag is not None:
            continue
        place = min(found.token or 0 for found in breaks) // FIELD
        if owner in minor_apps:
            signs.kinds_of_minor_apps.update(found.kind for found in breaks)
        if owner in minor_apps or _is_unseen(owner):
            signs.places_of_users.add(place)
        if isinstance(owner, Family) and breaks[0].matched_tokens <= _MOST_TOKENS_OF_A_USER:
            signs.places_of_families.add(place)
    return signs


def _place_of(breaks: list[FoundBreak]) -> Hashable:
    costliest = breaks[0]
    return costliest.kind, (costliest.token or 0) // FIELD


def _is_unseen(owner: Owner | None) -> bool:
    return owner is not None and not owner.opening


def _minor_apps(apps: Mapping[int, Owner]) -> set[Owner]:
    """The apps that are too small or too short-lived to be real apps for sure."""
    positions: defaultdict[Owner, list[int]] = defaultdict(list)
    for position, app in enumerate(apps.values()):
        positions[app].append(position)
    minor_apps = set()
    for app, own in positions.items():
        is_small = len(own) < _MOST_SHARE_OF_A_USER * len(apps)
        is_short_lived = own[-1] - own[0] < _MOST_LIFETIME_OF_A_USER * len(apps)
        if is_small or is_short_lived:
            minor_apps.add(app)
    return minor_apps


def _family_of(owner: Owner | None) -> Owner | None:
    return owner.family if isinstance(owner, PromptApp) else owner


def _is_by_chance(owner: Owner | None, breaks: list[FoundBreak]) -> bool:
    """Whether only a few prompts of a retrieval app have had the same passage."""
    if owner is None or not owner.retrieves:
        return False
    return sum(found.requests for found in breaks) < _LEAST_SHARE * owner.totals.conversations
