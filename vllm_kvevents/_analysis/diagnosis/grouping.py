"""Decides which causes, of different requests, are one break."""

from collections.abc import Hashable, Iterable, Iterator
from itertools import count

from ..._requests.bounded import Latest
from ..._requests.request import Request
from .alignment import SOLID
from .comparison import FIELD, LEAD
from .findings import Cause, Finding

# Changing text is known again by this many tokens on one side. Those tokens lie as far from the
# change, since more of a clock or a name may change next time.
_ANCHOR = 12
_OPENING = 8  # fields at the start of prompts that open with so many tokens alike are one

_Side = tuple[Hashable, str]  # an app and a side of an edit, and the text there, going outwards


class Grouping:
    """Changing text is one break for each place, and any other kind one for each app.

    Conversations that start like no other, as without a system prompt, count as one app: those
    of one family, or else all those of a model that share no text with any other.
    """

    def __init__(self) -> None:
        self._ids = count(1)
        self._id_of: Latest[Hashable, int] = Latest()
        self._only_app: Latest[Hashable, int | None] = Latest()  # of each key of lone conversations

    def name(self, finding: Finding, owner: Hashable | None = None) -> None:
        """Give each cause the id of its break. `owner` is whose shared text is not first."""
        request, app = finding.request, finding.lineage.app
        assert app is not None
        for cause in finding.causes:
            keys, sides = _keys(cause, request, app.id)
            if cause.kind == "varying_selection":  # each selection opens like another app
                keys = [(app.family, cause.kind)]
            elif cause.shares_all:
                keys = [(owner, cause.kind)]
            break_id = self._find(sides) or self._find_any(keys)
            if cause.shares_all:
                break_id = self._find_any(keys) or break_id
            has_its_place = not cause.shares_all or cause.kind != "changing_text"
            if cause.edit is not None and has_its_place:
                place = cause.edit.start // SOLID if cause.kind == "changing_text" else None
                of_model = request.model, cause.kind, place
                of_family = app.family, cause.kind, place
                if app.totals.conversations <= request.weight:
                    has_relatives = app.family.totals.conversations > request.weight
                    lone = of_family if has_relatives else of_model
                    break_id = break_id or self._id_of.get(lone)
                    keys.append(lone)
                    is_only = self._only_app.get(lone, app.id) == app.id
                    self._only_app.put(lone, app.id if is_only else None)
                else:
                    self._forget_if_only_of(app.id, of_model)
                    self._forget_if_only_of(app.id, of_family)
            cause.break_id = break_id or next(self._ids)
            for key in (*keys, *map(_anchor, sides)):
                self._id_of.put(key, cause.break_id)

    def _forget_if_only_of(self, app_id: int, lone: Hashable) -> None:
        """The app has a second conversation now, so other lone conversations are not the app's."""
        if self._only_app.get(lone) == app_id:
            del self._only_app[lone]
            self._id_of.pop(lone, None)

    def _find(self, sides: list[_Side]) -> int | None:
        for side in sides:
            if found := self._id_of.get(_anchor(side)) or self._find_any(_shifted(side)):
                return found
        return None

    def _find_any(self, keys: Iterable[Hashable]) -> int | None:
        return next(filter(None, map(self._id_of.get, keys)), None)


def _keys(cause: Cause, request: Request, app_id: int) -> tuple[list[Hashable], list[_Side]]:
    """What a cause's break is known by: exact keys, and text that may have shifted."""
    edit = cause.edit
    if cause.unretained is not None:
        return [(request.model, cause.unretained._replace(tokens=0))], []
    if edit is None:
        return [cause.kind], []
    if cause.kind != "changing_text":
        return [(app_id, cause.kind)], []
    app = app_id if edit.start >= LEAD else None  # or the edit lies too early to tell the app
    text, span, end = request.text, 3 * _ANCHOR, edit.end + edit.matched
    keys: list[Hashable] = [(app_id, edit.start)]
    sides: list[_Side] = [((app, "after"), text[edit.end : min(edit.end + span, end)])]
    if app is not None:
        sides.append(((app, "before"), text[max(0, edit.start - span) : edit.start][::-1]))
    if app is None and edit.size <= FIELD:
        keys.append((request.model, "opening", text[: min(edit.start, _OPENING)]))
    return keys, sides


def _anchor(side: _Side) -> Hashable:
    name, text = side
    return name, text[: 2 * _ANCHOR][-_ANCHOR:]


def _shifted(side: _Side) -> Iterator[Hashable]:
    name, text = side
    return ((name, text[start : start + _ANCHOR]) for start in range(len(text) - _ANCHOR + 1))
