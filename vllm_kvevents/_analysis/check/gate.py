"""Judges a hit rate against a least one, or against that of an earlier input."""

from typing import NamedTuple

from ..._errors import UserError
from ..._requests.coverage import MAX_MISSING_SHARE
from ..diagnosis.breaks import Break
from .results import Check, Gate

_NEAR_TOKENS = 64  # an edit elsewhere in the prompt moves an old break


class Limits(NamedTuple):
    """The least hit rate in percent, and the most points that it may be below a baseline's."""

    min_hit_rate: float | None = None
    max_drop: float | None = None

    def check(self, *, has_baseline: bool) -> None:
        """Raise a `UserError` unless they make sense."""
        if has_baseline != (self.max_drop is not None):
            raise UserError("give --baseline and --max-drop together")
        for flag, value in zip(("--min-hit-rate", "--max-drop"), self, strict=True):
            if value is not None and not 0 <= value <= 100:
                raise UserError(f"{flag} is in percent, from 0 to 100, and not {value:g}")


class Standing(NamedTuple):
    """An input's figures, its breaks, and whether enough of its traffic was seen to judge it."""

    check: Check
    breaks: list[Break]
    is_enough: bool
    missing_share: float

    def percent(self) -> float | None:
        """Its hit rate, if that can be judged."""
        if not (self.is_enough and self.check.prompt_tokens) or self.check.hit_tokens is None:
            return None
        return 100 * self.check.hit_tokens / self.check.prompt_tokens


def judge(now: Standing, before: Standing | None, limits: Limits) -> Gate:
    """A gate fails if either limit is passed."""
    for name, standing in (("input", now), ("baseline", before)):
        if standing and standing.missing_share > MAX_MISSING_SHARE:
            reason = f"about {standing.missing_share:.0%} of the {name} is missing or in doubt"
            return Gate(None, reason, has_baseline=before is not None)
        if standing and standing.percent() is None:
            lack = "no known hit rate" if standing.is_enough else "too little traffic"
            return Gate(None, f"the {name} has {lack}", has_baseline=before is not None)
    rate = now.percent() or 0.0
    verdicts = []
    if limits.min_hit_rate is not None:
        is_met = rate >= limits.min_hit_rate
        relation = "at least" if is_met else "below"
        verdicts.append((is_met, f"is {rate:.1f}%, {relation} {limits.min_hit_rate:g}%"))
    if before and limits.max_drop is not None:
        earlier = before.percent() or 0.0
        is_met = earlier - rate <= limits.max_drop
        bound = f"a drop of {'no ' * is_met}more than {limits.max_drop:g} points"
        verdicts.append((is_met, f"went from {earlier:.1f}% to {rate:.1f}%, {bound}"))
    failures = [words for is_met, words in verdicts if not is_met]
    reason = "the hit rate " + ", and ".join(failures or [words for _, words in verdicts])
    if not failures:
        return Gate(True, reason, has_baseline=before is not None)
    new = [each for each in now.breaks if _is_new(each, now, before)] if before else now.breaks[:1]
    return Gate(False, reason, new, has_baseline=before is not None)


def _is_new(place: Break, now: Standing, before: Standing) -> bool:
    """It costs half a point or more, and the baseline has none like it that costs half as much."""
    share = place.lost_tokens / (now.check.prompt_tokens or 1)
    earlier = sum(each.lost_tokens for each in before.breaks if _are_alike(each, place))
    is_costly = share >= 0.005 or any(place.id in each.needs for each in now.breaks)
    return is_costly and 2 * earlier / (before.check.prompt_tokens or 1) < share


def _are_alike(one: Break, other: Break) -> bool:
    if one.kind != other.kind:
        return False
    if one.kind != "changing_text":  # the others are one break for each app, wherever they lie
        return True
    is_near = abs((one.token or 0) - (other.token or 0)) <= _NEAR_TOKENS
    return one.where == other.where if one.where and other.where else is_near
