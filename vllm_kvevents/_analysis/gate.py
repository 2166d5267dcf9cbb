"""Judges a hit rate against a least hit rate, or against the hit rate of an earlier input."""

from dataclasses import dataclass, field
from enum import Enum, auto

from .._requests.run import MAX_MISSING_SHARE
from .advice.ranking import least_gain
from .diagnosis.breaks import FoundBreak
from .questions import Limits
from .survey import Survey

_NEAR_TOKENS = 64  # an edit elsewhere in the prompt moves an old break by up to this much


class Lack(Enum):
    """Why an input's hit rate cannot be judged."""

    TOO_MUCH_MISSING = auto()
    TOO_LITTLE_TRAFFIC = auto()
    NO_HIT_RATE = auto()


@dataclass
class Unjudged:
    """The gate cannot be judged, because the input or the baseline lacks something."""

    lack: Lack
    survey: Survey
    is_baseline: bool


@dataclass
class Judgement:
    """How the hit rate compares with the limits.

    Attributes:
        percent: the hit rate.
        baseline_percent: the baseline's hit rate, if there is a baseline.
        is_high_enough: whether the least hit rate is met. None if there is no such limit.
        is_near_baseline: whether the drop is allowed. None if there is no such limit.
        breaks: if a limit is missed, the breaks that the baseline lacks, or else the costliest one.
    """

    percent: float
    baseline_percent: float | None = None
    is_high_enough: bool | None = None
    is_near_baseline: bool | None = None
    breaks: list[FoundBreak] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """Whether no limit is missed."""
        return self.is_high_enough is not False and self.is_near_baseline is not False


def judge(survey: Survey, baseline: Survey | None, limits: Limits) -> Judgement | Unjudged:
    """Hold the survey's hit rate against the limits."""
    for judged in filter(None, (survey, baseline)):
        if lack := _lack_of(judged):
            return Unjudged(lack, judged, is_baseline=judged is baseline)
    judgement = Judgement(_percent(survey))
    if limits.min_hit_rate is not None:
        judgement.is_high_enough = judgement.percent >= limits.min_hit_rate
    if baseline and limits.max_drop is not None:
        judgement.baseline_percent = _percent(baseline)
        drop = judgement.baseline_percent - judgement.percent
        judgement.is_near_baseline = drop <= limits.max_drop
    if not judgement.passed and baseline:
        judgement.breaks = [found for found in survey.breaks if _is_new(found, survey, baseline)]
    elif not judgement.passed:
        judgement.breaks = survey.breaks[:1]
    return judgement


def _lack_of(survey: Survey) -> Lack | None:
    standing = survey.standing
    if standing.missing_share > MAX_MISSING_SHARE:
        return Lack.TOO_MUCH_MISSING
    if not survey.has_enough_traffic:
        return Lack.TOO_LITTLE_TRAFFIC
    if standing.hit_tokens is None or not standing.prompt_tokens:
        return Lack.NO_HIT_RATE
    return None


def _percent(survey: Survey) -> float:
    return 100 * (survey.standing.hit_tokens or 0) / _prompt_tokens(survey)


def _prompt_tokens(survey: Survey) -> int:
    return survey.standing.prompt_tokens or 1


def _is_new(found: FoundBreak, survey: Survey, baseline: Survey) -> bool:
    """Whether the break is costly, and the baseline has no such break that costs half as much."""
    is_needed = any(found.id in other.needs for other in survey.breaks)
    is_costly = is_needed or found.lost_tokens >= least_gain(_prompt_tokens(survey))
    lost_before = sum(old.lost_tokens for old in baseline.breaks if _are_alike(old, found))
    share = found.lost_tokens / _prompt_tokens(survey)
    return is_costly and 2 * lost_before / _prompt_tokens(baseline) < share


def _are_alike(one: FoundBreak, other: FoundBreak) -> bool:
    if one.kind != other.kind:
        return False
    if one.kind != "changing_text":  # any other kind is one break for each app, wherever it lies
        return True
    if one.place and other.place:
        return one.place == other.place
    return abs((one.token or 0) - (other.token or 0)) <= _NEAR_TOKENS
