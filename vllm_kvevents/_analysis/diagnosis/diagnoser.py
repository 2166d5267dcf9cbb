"""Diagnoses each request once its prompt is whole, and adds up what the cold tokens were."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from ..._requests.request import Request
from ..._requests.run import LEAST_PROMPT_HISTORY, Run, Span, Step
from ..accounting import Accounts, Timeline
from .apps import OPENING, Apps, Family, Owner, PromptApp, Totals, shows_opening
from .breaks import Breaks, FoundBreak
from .comparison import FIELD, Comparison, Lineage, compare
from .findings import Finding, diagnose, sure_edits, with_shared_text_first
from .grouping import Grouping
from .history import History, NewText, Repeat, Sightings
from .kinds import REASONS
from .nearest import nearest
from .overlap import (
    TextOverlap,
    compare_by_hashes,
    intersection,
    length_of,
    overlap_of,
    without_stock_phrases,
)
from .passages import LEAST_RUN
from .places import Detokenize, Place, opening_words, place_of
from .retention import Residency, Unretained
from .shared_text import Outcome, SharedText, Suspect, Verdict

_MOST_OWNERS = 6  # of a prompt's repeated runs, to look for its nearest request among
_MOST_APPS = 10
# The history indexes many texts at once much more quickly, so the requests wait in a short queue.
_MOST_QUEUED_TEXTS = 64
_MOST_QUEUED_TOKENS = 32_768
_KIND_OF_FAULT = {
    Outcome.NOT_FIRST: "changing_text",
    Outcome.MOVING: "moved_text",
    Outcome.SELECTION: "varying_selection",
}


class NamedApp(NamedTuple):
    """An app as users see it. `owner` is None for all further apps together.

    Attributes:
        owner: the app, or the family that is really one app.
        totals: the sums of its requests.
        opening: with a tokenizer, the first words of its prompts.
    """

    owner: Owner | None
    totals: Totals
    opening: str = ""


class Leftover(NamedTuple):
    """The longest repeated text that nothing explains."""

    request_id: str
    token: int
    tokens: int
    place: Place | None


@dataclass
class Diagnosed:
    """Why prompts missed.

    Attributes:
        cold: the cold tokens by kind, which add up to all cold tokens. None stands for "unknown",
            and those tokens are then under `unexplained`.
        breaks: the costliest breaks, and any that they need. None without tokens to compare.
        lesser_breaks: the next breaks after those.
        apps: the apps that computed most, and then all others together. Empty without tokens.
        repeated_tokens: the computed prompt tokens whose text some earlier request had.
        unexplained_tokens: those that are neither of a break, nor evicted or on another server, nor
            text that recurs in ever new combinations.
        leftover: an example of those.
        needs_tokens: some cold tokens are unexplained, because the run has no tokens.
        unrooted_requests: the requests whose prompts' starts the run does not show.
        has_forgotten: each prompt was compared only with the latest prompts.
        hashes_differ: some engines give the same tokens different hashes.
    """

    cold: dict[str, int | None]
    breaks: list[FoundBreak] | None
    lesser_breaks: list[FoundBreak]
    apps: list[NamedApp]
    repeated_tokens: int | None
    unexplained_tokens: int | None
    leftover: Leftover | None
    needs_tokens: bool
    unrooted_requests: int
    has_forgotten: bool
    hashes_differ: bool


class _QueuedPrompt(NamedTuple):
    """What was known of a request when its prompt became whole.

    Attributes:
        holder: a recent request that had the prompt's known tokens.
        unseen_tokens: the prompt's tokens that no cache has had.
        unretained: for a hybrid model, what the engine had not kept.
    """

    holder: Request | None
    unseen_tokens: int
    unretained: Unretained | None


class Diagnoser:
    """Takes each step of a run that was read with spans, chains and tokens. Not thread-safe.

    Args:
        run: the input.
        detokenize: to say in which message or tool each break lies.
        on_finding: is given each finding once it is final, which may be as late as `finish`. That
            includes requests that do not count, since a fix would have changed those too.
        timeline: is told when the cold tokens of each kind were computed.

    Attributes:
        on_prompt: is given each request that is diagnosed, with its conversation and app.
    """

    def __init__(
        self,
        run: Run,
        detokenize: Detokenize | None = None,
        on_finding: Callable[[Finding], None] | None = None,
        timeline: Timeline | None = None,
    ) -> None:
        self.on_prompt: Callable[[Request, Lineage], None] = lambda request, lineage: None
        self._run = run
        self._on_finding = on_finding
        self._timeline = timeline
        self._history = History(max(run.history, LEAST_PROMPT_HISTORY))
        self._detokenize = detokenize
        self._apps = Apps()
        self._shared_text = SharedText()
        self._unexplained_tokens = 0
        self._leftover: Verdict | None = None
        self._grouping = Grouping()
        self._breaks = Breaks(detokenize)
        self._cold: defaultdict[str, int] = defaultdict(int)
        self._unrooted_requests = 0
        # Of each prompt that is not yet whole.
        self._unseen_tokens: defaultdict[Request, int] = defaultdict(int)
        self._residency: dict[Request, Residency] = {}
        self._queue: list[tuple[NewText, _QueuedPrompt | None]] = []  # None for a reply
        self._queued_tokens = 0

    def add(self, step: Step) -> None:
        """Take the run's next step. A request that does not count is in no sum."""
        layout = step.engine.layout if step.engine else None
        is_hybrid = layout is not None and len(layout.groups) > 1
        for span in step.spans:
            request = span.request
            if request is None or not request.is_rooted:
                continue
            if is_hybrid and request.prefilled_step in (None, step.number):
                self._residency.setdefault(request, Residency(request)).add(span)
            if span.cause == "cold" and span.start is not None and step.counts:
                self._count_cold(request, span, span.start + span.blocks * span.block_size)
        for request in step.prefilled:
            if _is_diagnosed(request):
                self._queue_prompt(request)
        for request in step.finished:
            self._unseen_tokens.pop(request, 0)
            self._residency.pop(request, None)
            if request.text and any(request.later_text) and _is_diagnosed(request):
                self._queue_text(NewText(request, request.content(), len(request.text)), None)
        for request in step.started:
            if request.counts and not request.is_rooted:
                self._unrooted_requests += 1

    def finish(self) -> None:
        """The run is over. Decide the findings that were waiting for later requests."""
        self._work_off_queue()
        self._decide_suspects(self._history.memory.generation + 1)

    def conclude(self, accounts: Accounts) -> Diagnosed:
        """The diagnosis of the whole run. `accounts` has had the same steps."""
        self.finish()
        run = self._run
        named = self._cold
        rest = max(0, accounts.total_tally().tokens["cold"] - sum(named.values()))
        has_prompt_lengths = accounts.total_prompts(run.streams.values()).tokens is not None
        saw_all = run.has_tokens and has_prompt_lengths and not self._unrooted_requests
        cold: dict[str, int | None] = {
            "generated": named["generated"] or (0 if has_prompt_lengths else None),
            "new_content": rest if saw_all else None,
            "evicted_elsewhere": named["evicted_elsewhere"],
            **{reason: named[reason] if run.has_tokens else None for reason in REASONS},
            "unexplained": 0 if saw_all else rest,
        }
        breaks = self._breaks.top()
        apps = self._named_apps() if run.has_tokens else []
        repeated_tokens = sum(app.totals.repeated_tokens for app in apps)
        unexplained_tokens, leftover = self._unexplained()
        return Diagnosed(
            cold,
            breaks=breaks if run.has_tokens or breaks else None,
            lesser_breaks=self._breaks.lesser(breaks),
            apps=apps,
            repeated_tokens=repeated_tokens if run.has_tokens else None,
            unexplained_tokens=min(unexplained_tokens, repeated_tokens) if run.has_tokens else None,
            leftover=leftover,
            needs_tokens=rest > 0 and not run.has_tokens,
            unrooted_requests=self._unrooted_requests,
            has_forgotten=self._history.memory.generation > 1 or run.has_forgotten_prompts,
            hashes_differ="hashing" in self._breaks.reasons,
        )

    def _queue_prompt(self, request: Request) -> None:
        unseen_tokens = self._unseen_tokens.pop(request, 0)
        residency = self._residency.pop(request, None)
        unretained = residency.unretained() if residency else None
        if request.reads_cache and not (self._run.has_tokens or unretained):
            return
        text = request.content()[: len(request.text)] if request.media else request.text
        holder = request.holder
        # After a late join, the text of known blocks may be seen only now.
        shows_known_text = holder is None or holder.hidden_tokens > request.hidden_tokens
        new_text = NewText(request, text, 0 if shows_known_text else request.known_tokens)
        self._queue_text(new_text, _QueuedPrompt(holder, unseen_tokens, unretained))

    def _queue_text(self, new_text: NewText, prompt: _QueuedPrompt | None) -> None:
        self._queue.append((new_text, prompt))
        self._queued_tokens += len(new_text.text) - new_text.start
        is_full = (
            len(self._queue) >= _MOST_QUEUED_TEXTS or self._queued_tokens >= _MOST_QUEUED_TOKENS
        )
        if is_full or new_text.request.is_guessed:  # a later batch may change a guessed request
            self._work_off_queue()

    def _work_off_queue(self) -> None:
        if not self._queue:
            return
        queue, self._queue, self._queued_tokens = self._queue, [], 0
        all_sightings = self._history.add_texts([new_text for new_text, _ in queue])
        for (new_text, prompt), sightings in zip(queue, all_sightings, strict=True):
            if prompt is not None:
                self._diagnose(new_text.request, new_text.text, prompt, sightings)

    def _diagnose(
        self, request: Request, text: str, prompt: _QueuedPrompt, sightings: Sightings
    ) -> None:
        holder, unseen_tokens, unretained = prompt
        history = self._history
        all_repeats = sightings.repeats(text, request.known_tokens)
        repeats = without_stock_phrases(all_repeats)
        found = nearest(request, text, holder, history, sightings, repeats)
        explained_tokens, overlap = self._unexplained_overlap(request, text, repeats, found)
        known_app = self._known_app(request, text, repeats, found)
        if found is not None:
            self._apps.note_common_prefix(request.model, found.shared)
        header_tokens = self._apps.header_tokens(request.model)
        app = known_app or self._apps.new_app(request, _relative(found, overlap, header_tokens))
        lineage = Lineage(request.order, app)
        if found is not None and found.continues and found.lineage.app is not None:
            lineage = Lineage(found.lineage.conversation, app, found.replies())
            if found.edits:
                self._shared_text.note_edited_turn(app)
        if app.family.unseen_apps is not None and shows_opening(request):
            runs = [run for run in sightings.repeats(text, 0) if not _may_be_header(run, request)]
            self._apps.show_family(app.family, self._apps_with(runs))
        self._apps.add(request, app, _totals_of(request, lineage, all_repeats))

        if overlap is not None:
            owner = app if known_app or app.tag is not None else app.family
            with_latest_of = partial(self._overlap_with_latest, request, text, repeats, overlap)
            has_kin = owner is app.family and app.kin.is_established
            suspect = Suspect(
                request,
                lineage,
                owner,
                found,
                nearest=overlap,
                latest=with_latest_of(owner),
                latest_of_kin=with_latest_of(app.kin) if has_kin else None,
                explained_tokens=explained_tokens,
                unretained=unretained,
                unseen_tokens=unseen_tokens,
            )
            self._shared_text.add(suspect, history.memory.generation)
        elif found is not None:
            finding = diagnose(request, found, unretained)
            if finding is not None and request.counts and not found.continues:
                self._shared_text.note_simple_fault(app, request.weight)
            self._count(finding, lineage, unseen_tokens)
        history.add_prompt(request, lineage._replace(is_suspect=overlap is not None))
        self.on_prompt(request, lineage)
        self._decide_suspects(history.memory.generation - 1)

    def _apps_with(self, repeats: list[Repeat]) -> Iterator[PromptApp]:
        """The apps that these runs are from. The longest run's app comes first."""
        longest_first = sorted(repeats, key=lambda run: run.start - run.end)
        return filter(None, (self._history.lineage_of(run.owner).app for run in longest_first))

    def _unexplained_overlap(
        self, request: Request, text: str, repeats: list[Repeat], found: Comparison | None
    ) -> tuple[int, TextOverlap | None]:
        """What sure edits explain, and the largest overlap if they leave some repeated text."""
        edits = sure_edits(found) if found else []
        end = max(request.known_tokens, found.shared if found else 0)
        end = max([end, *(edit.end + edit.matched for edit in edits)])
        long_edits = [edit for edit in edits if edit.size > FIELD and not edit.is_reordering]
        explained_tokens = end - sum(edit.added for edit in long_edits)
        is_next_turn = found is not None and found.continues
        if not repeats or (is_next_turn and not edits):
            return explained_tokens, None
        if found and is_next_turn and long_edits and found.is_before_replies(long_edits[0]):
            # Only the app's other requests show whether the edit is part of a selection.
            return explained_tokens, overlap_of(request, text, repeats, found)
        unmatched = [*((edit.start, edit.end) for edit in long_edits), (end, len(text))]
        if length_of(list(intersection([run[:2] for run in repeats], unmatched))) < LEAST_RUN:
            return explained_tokens, None
        comparisons = [found] if found else []
        if not is_next_turn:
            lengths: Counter[Request] = Counter()
            for start, run_end, owner in repeats:
                lengths[owner] += run_end - start
            others = (owner for owner, _ in lengths.most_common(_MOST_OWNERS))
            comparisons += (
                self._compare(request, text, other)
                for other in others
                if not found or other is not found.earlier
            )
        overlaps = (overlap_of(request, text, repeats, comparison) for comparison in comparisons)
        return explained_tokens, max(overlaps, key=lambda overlap: overlap.tokens)

    def _overlap_with_latest(
        self, request: Request, text: str, repeats: list[Repeat], nearest: TextOverlap, owner: Owner
    ) -> TextOverlap:
        """Some request has the same documents by chance. The latest shows what is fixed."""
        latest = None if nearest.found.continues else self._history.last_first_turn_of(owner)
        if latest is None or latest is nearest.found.earlier:
            return nearest
        return overlap_of(request, text, repeats, self._compare(request, text, latest))

    def _compare(self, request: Request, text: str, earlier: Request) -> Comparison:
        """Compare a request with one that is known not to be its last turn."""
        lineage = self._history.lineage_of(earlier)
        found = compare(request, text, earlier, lineage)
        if found is None or found.continues:
            return compare_by_hashes(request, earlier, lineage)
        return found

    def _known_app(
        self, request: Request, text: str, repeats: list[Repeat], found: Comparison | None
    ) -> PromptApp | None:
        """The app of the request's tag, of its last turn, or of prompts with its opening."""
        if request.tag is not None:
            return self._apps.find(request)
        if found is not None and found.continues and (app := _untagged_app(found)):
            return app
        if app := self._apps.find(request) or _app_that_opens_alike(found):
            return app
        # The nearest request may be another app's, or have no app yet because it is being computed.
        if repeats and repeats[0].start < OPENING:
            earlier = repeats[0].owner
            lineage = self._history.lineage_of(earlier)
            return _app_that_opens_alike(compare(request, text, earlier, lineage))
        return None

    def _decide_suspects(self, generation: int) -> None:
        for verdict in self._shared_text.verdicts(generation):
            suspect, outcome, overlap, tokens = verdict
            request, unretained = suspect.request, suspect.unretained
            finding = None
            if kind := _KIND_OF_FAULT.get(outcome):
                finding = with_shared_text_first(request, overlap, tokens, kind, unretained)
            elif suspect.found:
                finding = diagnose(
                    request, replace(suspect.found, may_be_two_tasks=False), unretained
                )
            if finding and kind and isinstance(suspect.owner, Family):
                finding.is_between_apps = (
                    suspect.app.id == request.order and suspect.app.totals.requests > request.weight
                )
            self._count(finding, suspect.lineage, suspect.unseen_tokens, suspect.owner)
            if outcome is Outcome.UNEXPLAINED and request.counts:
                self._unexplained_tokens += request.weight * _unexplained_in(verdict)
                self._leftover = max(verdict, self._leftover or verdict, key=_unexplained_in)

    def _unexplained(self) -> tuple[int, Leftover | None]:
        """The repeated tokens that no recurring break accounts for, and the longest such text."""
        tokens = self._unexplained_tokens
        examples = []
        if verdict := self._leftover:
            request, token = verdict.suspect.request, verdict.overlap.first_shared_token
            place = self._place_of(request, token)
            examples.append(Leftover(request.request_id, token, _unexplained_in(verdict), place))
        if one_offs := self._breaks.one_offs(self._run.sample):
            tokens += one_offs.lost_tokens
            cause = one_offs.cause
            token = cause.edit.end if cause.edit else 0
            place = self._place_of(one_offs.request, token)
            examples.append(Leftover(one_offs.request_id, token, cause.lost_tokens, place))
        return tokens, max(examples, key=lambda example: example.tokens, default=None)

    def _place_of(self, request: Request | None, token: int) -> Place | None:
        return place_of(request, token, self._detokenize) if request and self._detokenize else None

    def _named_apps(self) -> list[NamedApp]:
        totals = self._apps.totals()
        others = totals.pop(None)
        ranked = sorted(
            totals, key=lambda owner: totals[owner].hit_tokens - totals[owner].prompt_tokens
        )
        apps: list[NamedApp] = []
        for owner in filter(None, ranked):
            is_an_app = (
                owner.tag is not None
                or totals[owner].conversations > self._run.sample
                or len(totals) == 1
            )
            if is_an_app and len(apps) < _MOST_APPS and totals[owner].requests:
                opening = opening_words(owner.opening, self._detokenize) if self._detokenize else ""
                apps.append(NamedApp(owner, totals[owner], opening))
            else:
                others.add(totals[owner])
        return [*apps, NamedApp(None, others)] if others.requests else apps

    def _count(
        self,
        finding: Finding | None,
        lineage: Lineage,
        unseen_tokens: int,
        owner: Hashable | None = None,
    ) -> None:
        if finding is None:
            return
        finding.cold_tokens = unseen_tokens
        finding.lineage = lineage
        finding.is_next_turn = (
            lineage.conversation == self._history.lineage_of(finding.earlier).conversation
        )
        self._grouping.name(finding, owner)
        if finding.request.counts:
            self._add_to_sums(finding)
        if self._on_finding is not None:
            self._on_finding(finding)

    def _add_to_sums(self, finding: Finding) -> None:
        self._breaks.add(finding)
        seen_tokens, cold_tokens = finding.seen_tokens, finding.cold_tokens
        for cause in finding.causes:
            tokens = min(max(0, cause.lost_tokens - seen_tokens), cold_tokens)
            self._name_cold(finding.request.seen_at, cause.reason, tokens)
            seen_tokens = max(0, seen_tokens - cause.lost_tokens)
            cold_tokens -= tokens

    def _count_cold(self, request: Request, span: Span, end: int) -> None:
        start = end - span.tokens
        generated = request.generated_within(start, end) if request.admission else 0
        seen = max(0, min(request.known_tokens, request.prompt_tokens, end) - start)
        self._name_cold(span.time, "generated", generated)
        self._name_cold(span.time, "evicted_elsewhere", seen)
        if start < request.prompt_tokens:
            self._unseen_tokens[request] += end - start - generated - seen

    def _name_cold(self, time: float, kind: str, tokens: int) -> None:
        self._cold[kind] += tokens
        if tokens and self._timeline is not None:
            self._timeline.name_cold(time, kind, tokens)


def _is_diagnosed(request: Request) -> bool:
    return request.is_rooted and not request.decodes


def _untagged_app(found: Comparison) -> PromptApp | None:
    app = found.lineage.app
    return app if app and app.tag is None else None


def _app_that_opens_alike(found: Comparison | None) -> PromptApp | None:
    """The earlier request's app, if the two prompts' openings differ only in fields."""
    if found is None:
        return None
    fields = takewhile(lambda edit: edit.size <= FIELD or edit.is_reordering, found.edits)
    alike_tokens = found.shared + sum(edit.same + edit.matched for edit in fields)
    return _untagged_app(found) if alike_tokens >= OPENING else None


def _may_be_header(run: Repeat, request: Request) -> bool:
    return run.start <= request.hidden_tokens and run.end <= OPENING


def _relative(
    found: Comparison | None, overlap: TextOverlap | None, header_tokens: int
) -> PromptApp | None:
    """An app that shares more than the header with a request that opens like no other."""
    if overlap is not None:
        return overlap.found.lineage.app
    return found.lineage.app if found and found.matched - header_tokens >= FIELD else None


def _totals_of(request: Request, lineage: Lineage, repeats: list[Repeat]) -> Totals:
    if not request.counts:
        return Totals()
    hit_tokens = request.hit_tokens or 0
    known_tokens = min(request.known_tokens, request.prompt_tokens)
    runs = intersection([run[:2] for run in repeats], [(hit_tokens, request.prompt_tokens)])
    repeated_tokens = max(0, known_tokens - hit_tokens) + length_of(list(runs))
    is_first_turn = lineage.conversation == request.order
    counts = (1, is_first_turn, request.prompt_tokens, hit_tokens, repeated_tokens)
    return Totals(*(request.weight * count for count in counts))


def _unexplained_in(verdict: Verdict) -> int:
    return max(0, verdict.tokens - verdict.suspect.explained_tokens)
