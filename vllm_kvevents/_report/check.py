"""The answer of `check`, in words. `check --json` prints these structs."""

import math
from collections.abc import Iterable, Iterator

import msgspec

from .._analysis.advice.prefix_calls import PrefixCalls
from .._analysis.advice.prompt_fixes import Audience, FixWith, PromptFix, Traffic
from .._analysis.advice.ranking import Gain
from .._analysis.check import Advice
from .._analysis.diagnosis.breaks import FoundBreak
from .._analysis.diagnosis.places import Diff
from .._analysis.gate import Judgement, Lack, Unjudged
from .._analysis.questions import Limits, Question
from .._analysis.survey import LEAST_REQUESTS, RateSource, Survey
from .._requests.run import Run
from .._text import HOW_TO_TURN_EVENTS_ON
from .breaks import App, Break, apps_of, break_of, diagnosis_of, where_of
from .changes import how_to, main_breaks, what_to_do
from .numbers import count_of, duration, moment
from .plan import refusal_of, replayed_part, warnings_on
from .summary import incomplete, notes_on
from .unseen import unseen_traffic, untried_changes

_MOST_UNEXPLAINED_POINTS = 2
_GOOD_REQUESTS = 100
_NAMED_KEYS = 2


class Action(msgspec.Struct, kw_only=True):
    """One thing to do, or several that gain only together.

    Attributes:
        kind: "prompt", "engine", "routing", "hardware" or "order".
        what: the action, in a few words.
        how: how to do it, or what it costs.
        whose: the traffic that the action concerns, in a few words.
        saved_tokens: how many fewer tokens are then computed.
        saved_share: their share of the prompt tokens that are computed today.
        hit_tokens: today's hits and the saved tokens together. None if today's hits are unknown.
        at_most: the saved tokens are a bound, and come from no replay of the change itself.
        at_least: the gain has not settled, so a longer input could raise it.
        error_tokens: if conversations were sampled, how far that may have put the saved tokens off.
        engine_flags: as in a plan's scenario.
        with_setup: the prompt fix gains only together with a change of setup, which is included.
        breaks: the breaks of the diagnosis that the action fixes.
        diffs: with a tokenizer, the text at each break that has any.
        first_seen: the Unix time of the first request with one of the breaks, if that is known.
        traffic: who loses most to the breaks.
        model: whose servers the action is about, if the input has several models.
        then: the best further step that gains only after this one. Its figures include this one's.
    """

    kind: str
    what: str
    how: str
    whose: str = "all requests"
    saved_tokens: int
    saved_share: float = 0.0
    hit_tokens: int | None = None
    at_most: bool = False
    at_least: bool = False
    error_tokens: int = 0
    engine_flags: dict[str, str] = {}
    with_setup: bool = False
    breaks: list[Break] = []
    diffs: list[Diff] = []
    first_seen: float | None = None
    traffic: list[Traffic] = []
    model: str | None = None
    then: "Action | None" = None


class Gate(msgspec.Struct):
    """Whether the hit rate is good enough.

    Attributes:
        passed: None if the hit rate cannot be judged.
        reason: why, in a sentence.
        breaks: if the gate failed, the breaks that the baseline lacks, or else the costliest one.
        has_baseline: whether the gate compares with a baseline.
    """

    passed: bool | None
    reason: str
    breaks: list[Break] = []
    has_baseline: bool = False


class Check(msgspec.Struct, kw_only=True):
    """The whole answer. None stands for "unknown".

    Attributes:
        read_as: what the figures are about, in words.
        requests: how many requests the figures are about.
        seconds: the time over which the requests came.
        prompt_tokens: as in `report`, each prompt once.
        hit_tokens: today's hits. For a log with no model, the hits in an unlimited cache.
        at_most: `hit_tokens` is a bound, because the log's model is a hybrid.
        repeated_tokens: computed prompt tokens whose text an earlier request had, at any position.
        unexplained_tokens: the part of those that no action or note accounts for.
        apps: the apps that computed most, and then all others together.
        actions: best first. Empty if nothing gains half a point, or if there is too little traffic.
        together: all listed prompt, engine and routing changes at once, if there are several.
        healthy: nothing gains half a point, and enough was seen to know that.
        settled: False if a longer input could raise the gain of some change, listed or not.
        watch_seconds: how long a watch would settle all gains, at this pace. None if they have
            settled, or if that is unknown.
        sample: the gains were counted on one conversation in this many.
        verdict: if there is no action, why.
        unseen: the parts of the traffic that were not seen, and the changes that were not tried.
        notes: those of `unseen`, and then all else that qualifies a figure or would tell more.
        gate: the gate, if one was asked for.
    """

    read_as: str
    requests: int | None
    seconds: float
    prompt_tokens: int | None
    hit_tokens: int | None
    at_most: bool = False
    repeated_tokens: int | None = None
    unexplained_tokens: int | None = None
    apps: list[App] = []
    actions: list[Action] = []
    together: Action | None = None
    healthy: bool = False
    settled: bool = False
    watch_seconds: float | None = None
    sample: int = 1
    verdict: str | None = None
    unseen: list[str] = []
    notes: list[str] = []
    gate: Gate | None = None


def check_of(survey: Survey, advice: Advice | None) -> Check:
    """Today's figures and the advice, in words. The gate is left to `gate_of`."""
    run, standing = survey.run, survey.standing
    check = Check(
        read_as=_scope(survey),
        requests=standing.requests,
        seconds=standing.seconds,
        prompt_tokens=standing.prompt_tokens,
        hit_tokens=standing.hit_tokens,
        at_most=run.overstates_hits,
        notes=list(_steps_that_tell_more(run)),
    )
    if run.watched and not run.watched.seconds:  # the notes say why no server had events
        return check
    check.unseen = list(_sentences(unseen_traffic(run)))
    if survey.diagnosed and run.metrics is None:
        check.repeated_tokens = survey.diagnosed.repeated_tokens
        check.unexplained_tokens = survey.diagnosed.unexplained_tokens
        check.apps = apps_of(survey.diagnosed)
    if advice is None:
        check.verdict = _why_nothing_is_ranked(survey, is_partial=bool(check.unseen))
    else:
        _add_advice(check, survey, advice)
    check.notes += _sentences([*incomplete(run), *notes_on(run)])
    if survey.diagnosed and run.has_tokens:
        check.notes += diagnosis_of(survey.diagnosed).notes
    check.notes = list(dict.fromkeys([*check.unseen, *check.notes]))
    return check


def _add_advice(check: Check, survey: Survey, advice: Advice) -> None:
    run = survey.run
    check.unseen += _sentences(untried_changes(advice))
    check.actions = [_action_of(gain, survey, advice) for gain in advice.gains]
    if advice.together is not None:
        check.together = _action_of(advice.together, survey, advice)
    check.settled = advice.is_settled
    check.watch_seconds = advice.watch_seconds and round(advice.watch_seconds)
    check.sample = max((study.workload.sample for study in advice.studies), default=run.sample)
    leftover = _leftover(check, survey)
    check.notes[:0] = filter(None, [leftover])
    if leftover and not check.actions:
        check.verdict = "No verdict: no known change gains half a point, but some text is repeated."
    elif check.actions:
        check.notes[:0] = [] if check.settled else [_how_to_settle(survey, advice)]
    elif check.settled or check.unseen:
        check.verdict = _why_nothing_gains(run, advice, is_partial=bool(check.unseen))
        check.healthy = run.has_tokens and bool(advice.studies) and not check.unseen
    else:
        check.verdict = f"Nothing has gained half a point so far. {_how_to_settle(survey, advice)}"
    check.notes += _notes_on_replays(survey, advice)


def _leftover(check: Check, survey: Survey) -> str | None:
    """A sentence on the repeated text that nothing explains, if there is much of it."""
    leftover = survey.diagnosed.leftover if survey.diagnosed else None
    points = 100 * (check.unexplained_tokens or 0) / max(1, check.prompt_tokens or 0)
    if leftover is None or points <= _MOST_UNEXPLAINED_POINTS:
        return None
    where = f"in {where_of(leftover.place)}" if leftover.place else f"at token {leftover.token:,}"
    return (
        f"{points:.1f} points are computed again for no known reason. The longest such text has "
        f"{leftover.tokens:,} tokens, and is {where} of the request {leftover.request_id}."
    )


def _how_to_settle(survey: Survey, advice: Advice) -> str:
    spans = [study.workload.seconds for study in advice.studies]
    covered = duration(min(spans, default=survey.standing.seconds))
    words = (
        f"The servers were warm, and only pauses of up to {covered} were seen. Users who return "
        "later could raise the gains."
    )
    if advice.watch_seconds is None:
        return words
    wanted = f"{math.ceil(advice.watch_seconds / 60):,} min"
    return f"{words} At this pace, {wanted} of traffic would settle them."


def gate_of(judgement: Judgement | Unjudged, limits: Limits) -> Gate:
    """A gate's judgement, in words."""
    has_baseline = limits.max_drop is not None
    if isinstance(judgement, Unjudged):
        return Gate(None, _why_unjudged(judgement), has_baseline=has_baseline)
    percent = judgement.percent
    clauses = []
    if judgement.is_high_enough is not None:
        relation = "at least" if judgement.is_high_enough else "below"
        clause = f"is {percent:.1f}%, {relation} {limits.min_hit_rate:g}%"
        clauses.append((judgement.is_high_enough, clause))
    if judgement.is_near_baseline is not None:
        relation = "no more than" if judgement.is_near_baseline else "more than"
        clause = (
            f"went from {judgement.baseline_percent:.1f}% to {percent:.1f}%, a drop of {relation} "
            f"{limits.max_drop:g} points"
        )
        clauses.append((judgement.is_near_baseline, clause))
    deciding = [clause for is_met, clause in clauses if is_met == judgement.passed]
    reason = f"the hit rate {', and '.join(deciding)}"
    return Gate(judgement.passed, reason, list(map(break_of, judgement.breaks)), has_baseline)


def _why_unjudged(unjudged: Unjudged) -> str:
    name = "baseline" if unjudged.is_baseline else "input"
    match unjudged.lack:
        case Lack.TOO_MUCH_MISSING:
            share = unjudged.survey.standing.missing_share
            return f"about {share:.0%} of the {name} is missing or in doubt"
        case Lack.TOO_LITTLE_TRAFFIC:
            return f"the {name} has too little traffic"
        case Lack.NO_HIT_RATE:
            return f"the {name} has no known hit rate"


def _scope(survey: Survey) -> str:
    run = survey.run
    match survey.standing.source:
        case RateSource.RECORDS if run.modelled_as:
            return f"from {run.name}, served one at a time by {run.modelled_as}"
        case RateSource.RECORDS:
            servers = f"on {count_of(len(run.streams), 'server')}"
            if run.watched is None or not run.watched.history_seconds:
                return servers
            start = moment(run.watched.started_at - run.watched.history_seconds)
            return f"{servers}, with their history since {start:%Y-%m-%d %H:%M:%S} UTC"
        case RateSource.UNLIMITED_CACHE:
            return f"from {run.name}, in an unlimited cache"
        case RateSource.REPORTED_HITS:
            return f"from {run.name}, with the hits that it gives"
        case RateSource.METRICS:
            return "by the servers' /metrics"
        case RateSource.METRICS_SINCE_START:
            return "since the servers started, by their /metrics"


def _action_of(
    gain: Gain, survey: Survey, advice: Advice, *, is_a_follow_up: bool = False
) -> Action:
    change = gain.change
    hit_tokens = survey.standing.hit_tokens
    action = Action(
        kind=change.kind,
        what=what_to_do(change),
        how=how_to(change, gain),
        saved_tokens=gain.saved_tokens,
        saved_share=gain.saved_tokens / max(1, advice.computed_tokens),
        hit_tokens=None if hit_tokens is None else hit_tokens + gain.saved_tokens,
        at_most=gain.at_most,
        at_least=gain.at_least,
        engine_flags=gain.scenario.engine_flags if gain.scenario else {},
        with_setup=isinstance(change, FixWith)
        or (isinstance(change, PrefixCalls) and change.match_unit is not None),
        then=_action_of(gain.then, survey, advice, is_a_follow_up=True) if gain.then else None,
    )
    if gain.study and gain.scenario:
        action.error_tokens = round(gain.study.workload.scale_to_input * gain.scenario.error_tokens)
    if gain.study and len(advice.studies) > 1 and not is_a_follow_up:
        action.model = gain.study.workload.model
        action.whose = f"the model {action.model}"
    fix = change.fix if isinstance(change, FixWith) else change
    if isinstance(fix, PromptFix):
        audience = fix.audience()
        main = main_breaks(fix.breaks)
        action.whose = _whose(audience, main[-1], survey)
        action.breaks = list(map(break_of, fix.breaks))
        action.diffs = list(filter(None, (survey.diffs.get(found.id) for found in main)))
        action.first_seen = min(found.first_seen for found in main) or None
        action.traffic = audience.traffic
    return action


def _whose(audience: Audience, found: FoundBreak, survey: Survey) -> str:
    total = survey.prompts.requests
    count = f"{audience.requests:,}"
    if total and total >= audience.requests:
        count += f" of {total:,}"
    for app in survey.diagnosed.apps if survey.diagnosed else ():
        if app.owner is found.owner and app.opening and not audience.keys["tag"]:
            return f'{count} requests, of the app with "{app.opening}..."'
    has_models = len({owner.model for owner in survey.apps.values()}) > 1
    for by, distinct in audience.keys.items():
        if not distinct or (by == "model" and not has_models):
            continue
        keys = [traffic.key for traffic in audience.traffic if traffic.by == by]
        if distinct <= _NAMED_KEYS:
            return (
                f"{count} requests, of the {by}{'s' if distinct > 1 else ''} {' and '.join(keys)}"
            )
        return f"{count} requests, of {distinct:,} {by}s such as {keys[0]}"
    return f"{count} requests"


def _why_nothing_is_ranked(survey: Survey, *, is_partial: bool) -> str:
    run, standing = survey.run, survey.standing
    lacks_events = run.has_caches and survey.requests < LEAST_REQUESTS and not run.stock_requests
    if lacks_events and (survey.has_enough_traffic or (is_partial and not survey.requests)):
        return "The events show too little of the traffic to rank changes."
    requests = survey.requests if standing.requests is None else standing.requests
    came = "No request came, so nothing is ranked."
    if requests:
        came = f"{requests} request{' is' if requests == 1 else 's are'} too few to rank changes."
    if not run.has_caches or run.modelled_as:
        return f"{came} Give a longer log or trace."
    flag = "--for" if run.watched else "record --for"
    if requests < 2 or standing.seconds < 1:
        return f"{came} Watch while the servers have about {_GOOD_REQUESTS} requests: {flag} 10m."
    minutes = math.ceil(standing.seconds * _GOOD_REQUESTS / requests / 60)
    return f"{came} At this pace, {_GOOD_REQUESTS} would take {minutes} min: {flag} {minutes}m."


def _why_nothing_gains(run: Run, advice: Advice, *, is_partial: bool) -> str:
    if is_partial:
        return "No verdict, since a part was not seen. In the rest, nothing gains half a point."
    if not run.has_prompts:
        return "A trace has no prompts and no setup to change. `plan` shows what cache it needs."
    if not run.has_caches:
        return "These prompts are healthy: no change to them gains half a point."
    if not advice.studies:
        return "Nothing that can be seen here would gain half a point."
    if not run.has_tokens:
        return "The setup is healthy: no change to flags, routing or hardware gains half a point."
    return "This is healthy: no change to prompts, flags, routing or hardware gains half a point."


def _steps_that_tell_more(run: Run) -> Iterator[str]:
    without_caching = [server.address for server in run.servers if server.first.has_caching_off]
    without_events = [server.address for server in run.servers if server.first.has_events_off]
    if without_caching:
        servers = _first_and_count(without_caching)
        yield f"Prefix caching is off on {servers}. Start vLLM with --enable-prefix-caching."
    elif without_events:
        yield (
            f"KV cache events are off on {_first_and_count(without_events)}. To learn what to "
            f"change, install this package beside vLLM, and {HOW_TO_TURN_EVENTS_ON}."
        )
    elif run.stock_requests:
        yield (
            "These are stock vLLM's events, which show no requests, so each gain is only a bound. "
            "For replays, install this package beside vLLM and restart it."
        )
    elif run.watched and not run.watched.seconds:
        yield from _sentences(f"{server.address}: {server.first.trouble}" for server in run.servers)
    elif run.has_caches and not run.has_tokens:
        yield (
            "The recording has no tokens, so its prompts were not compared. For that, check the "
            "live servers, or record with --tokens."
        )
    if run.watched and run.watched.history_seconds and run.metrics is None:
        yield "If you have just changed something, leave the history out with --since start."
    if run.has_tokens:
        yield from _sentences(run.read_as[1:])  # the first only gives the block size
    if run.has_tokens and run.reported and run.reported.prompt_tokens:
        rate = run.reported.hit_tokens / run.reported.prompt_tokens
        yield f"The log's own servers reported {rate:.1%}. Check them to learn what they lose."


def _notes_on_replays(survey: Survey, advice: Advice) -> Iterator[str]:
    doubt = survey.no_workloads if advice.doubt is None else refusal_of(advice.doubt)
    if advice.was_interrupted:
        doubt = "the replays were interrupted"
    if doubt:
        yield f"Each gain is only a bound, because {doubt}."
    for study in advice.studies:
        workload = study.replayer.part_on_vllm() or study.workload
        if workload.requests_left_out:
            yield f"The gains are scaled up from {replayed_part(workload)}."
        if study.workload.today:  # an unlimited cache has nothing to warn of
            yield from _sentences(warnings_on(survey.run, study, Question()))


def _first_and_count(addresses: list[str]) -> str:
    return addresses[0] + (f" and {len(addresses) - 1:,} more" if len(addresses) > 1 else "")


def _sentences(clauses: Iterable[str]) -> Iterator[str]:
    """A clause that starts with an address or a path keeps its small letter."""
    for clause in clauses:
        starts_with_a_word = clause.partition(" ")[0].isalpha()
        sentence = clause[0].upper() + clause[1:] if starts_with_a_word else clause
        yield sentence.removesuffix(".") + "."
