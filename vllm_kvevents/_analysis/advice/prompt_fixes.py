"""A fix of one app's prompts, as a change, and whose requests the fix concerns."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import msgspec

from ..._requests.request import Request
from ..._requests.workload import Setup, Workload
from ..diagnosis.apps import Owner
from ..diagnosis.breaks import FoundBreak
from .changes import Change
from .fix_lines import Line, joined_lines
from .fixed_prompts import BrokenPrompt, BrokenPrompts, FixedWorkload, FixEffect

MOST_FIXES = 5
AUDIENCES = ("tag", "session", "model")
_LISTED_TRAFFIC = 8

# No change gains the first two kinds. What a window or Mamba group keeps is left to the flags.
_WITHOUT_A_FIX = ("adapter", "speculation", "not_retained")
# The fix of these kinds is a setting of the engine.
_ENGINE_KINDS = ("below_one_block", "hashing")
# These kinds break no hashes, so there is nothing to replay.
_NOT_REPLAYED = ("below_one_block", "skipped_cache")
# A replay of these kinds is only a bound, since the advice is not to send all old text again.
_BOUNDED = ("trimmed_history",)
# These kinds are not fixed by moving text, so each gets a line of its own.
_APART = (*_ENGINE_KINDS, *_NOT_REPLAYED, *_BOUNDED, "salt")


class Traffic(msgspec.Struct):
    """Some of the requests that a fix concerns. `by` is "tag", "session" or "model"."""

    by: str
    key: str
    requests: int
    lost_tokens: int


class Audience(NamedTuple):
    """Whose requests a fix concerns.

    Attributes:
        requests: how many requests have one of the breaks.
        keys: for each of `AUDIENCES`, how many different keys those requests have.
        traffic: for each of `AUDIENCES`, the keys that lose most.
    """

    requests: int
    keys: dict[str, int]
    traffic: list[Traffic]


@dataclass(frozen=True)
class PromptFix(Change):
    """Fix the breaks of one app."""

    breaks: tuple[FoundBreak, ...]  # in the order of the prompt
    prompts: BrokenPrompts = field(compare=False)
    apps: Mapping[int, Owner] = field(compare=False)  # by the requests' numbers
    owners: frozenset[Owner | None] = frozenset()  # the apps whose lesser breaks are fixed too

    @classmethod
    def for_breaks(
        cls, breaks: list[FoundBreak], prompts: BrokenPrompts, apps: Mapping[int, Owner]
    ) -> "list[PromptFix]":
        """One fix for each app, of all its breaks. The costliest fix comes first.

        A break that takes another kind of fix has its own, with any breaks that it needs. A break
        joins only the costliest such fix.

        Args:
            breaks: the costliest first.
            prompts: the prompts that have any break.
            apps: the app of each request.
        """
        by_id = {found.id: found for found in breaks if found.kind not in _WITHOUT_A_FIX}
        by_line: defaultdict[Line, list[FoundBreak]] = defaultdict(list)
        for found in by_id.values():
            by_line[found.owner, found.kind if found.kind in _APART else None].append(found)
        lines = list(joined_lines(by_line, apps))
        lines.sort(key=lambda line: -sum(found.most_tokens for found in line[0]))
        fixes = []
        taken: set[int] = set()
        for own_breaks, owners in lines:
            ids = [found.id for found in own_breaks]
            for break_id in ids:  # the list grows during the loop
                needs = by_id[break_id].needs
                ids += [needed for needed in needs if needed in by_id and needed not in ids]
            in_order = sorted(map(by_id.__getitem__, ids), key=lambda one: (one.token or 0, one.id))
            if taken.isdisjoint(ids):
                taken.update(ids)
                fixes.append(cls(tuple(in_order), prompts, apps, owners))
        return fixes[:MOST_FIXES]

    @property
    def kind(self) -> str:
        return "engine" if all(found.kind in _ENGINE_KINDS for found in self.breaks) else "prompt"

    @property
    def can_be_replayed(self) -> bool:
        """False if only the diagnosis can give a bound for the gain."""
        return not any(found.kind in _NOT_REPLAYED for found in self.breaks)

    @property
    def replay_is_a_bound(self) -> bool:
        """Whether the replay gains more than a user could."""
        return any(found.kind in _BOUNDED for found in self.breaks)

    def concerns(self, workload: Workload) -> bool:
        """Whether any request of the workload has one of the breaks."""
        numbers = (request.number for request in workload.requests if request.counts)
        prompts = filter(None, map(self.prompts.get, numbers))
        return any(map(self._own_effects, prompts))

    def lost_tokens(self, requests: Iterable[Request]) -> int:
        """What the breaks cost these requests, by the diagnosis."""
        prompts = filter(None, (self.prompts.get(request.number) for request in requests))
        return sum(map(self._lost_by, prompts))

    def all_lost_tokens(self, model: str | None) -> float:
        """What the breaks cost one model's requests in the whole input, by the diagnosis."""
        by_model: Counter[str | None] = Counter()  # of the latest prompts, which are kept
        for prompt in self.prompts.values():
            by_model[prompt.model] += self._lost_by(prompt)
        share = by_model[model] / max(1, by_model.total())
        return share * sum(found.lost_tokens for found in self.breaks)

    def audience(self) -> Audience:
        """Whose requests have one of the breaks."""
        prompts = [
            prompt
            for prompt in self.prompts.values()
            if prompt.weight and self._own_effects(prompt)
        ]
        kept_requests = sum(prompt.weight for prompt in prompts)
        audience = Audience(max(kept_requests, *(found.requests for found in self.breaks)), {}, [])
        for by in AUDIENCES:
            requests: Counter[str] = Counter()
            lost_tokens: Counter[str] = Counter()
            for prompt in prompts:
                if (key := getattr(prompt, by)) is not None:
                    requests[key] += prompt.weight
                    lost_tokens[key] += prompt.weight * self._lost_by(prompt)
            audience.keys[by] = len(requests)
            for key, tokens in lost_tokens.most_common(_LISTED_TRAFFIC):
                audience.traffic.append(Traffic(by, key, requests[key], tokens))
        return audience

    def changed_requests(self, workload: Workload) -> Workload:
        effects = {}
        for request in workload.requests:
            if prompt := self.prompts.get(request.number):
                # Fixing a cause gains nothing while an earlier cause stands.
                is_of_owner = self.apps.get(request.number) in self.owners
                for effect in prompt.effects:
                    is_included = is_of_owner and effect.kind not in (*_APART, *_WITHOUT_A_FIX)
                    if not (is_included or effect.break_id in self._ids):
                        break
                    effects[request.number] = effect
        builder = FixedWorkload(workload, self._common_tokens(effects))
        for request in workload.requests:
            app = self.apps.get(request.number)
            if effect_of_fix := effects.get(request.number):
                builder.add(request, app, self.prompts[request.number].earlier, effect_of_fix)
            else:
                builder.add(request, app)
        return builder.finish()

    def _common_tokens(self, effects: Mapping[int, FixEffect]) -> dict[Owner | None, int]:
        """For each app, how many tokens its conversations start with alike once they are fixed."""
        shared_tokens = defaultdict(list)
        for number, effect in effects.items():
            if number in self.apps and not self.prompts[number].is_next_turn:
                shared_tokens[self.apps[number]].append(effect.shared_tokens)
        return {app: min(tokens) for app, tokens in shared_tokens.items()}

    def _lost_by(self, prompt: BrokenPrompt) -> int:
        effects = self._own_effects(prompt) if prompt.weight else ()
        return sum(effect.lost_tokens for effect in effects)

    def _own_effects(self, prompt: BrokenPrompt) -> list[FixEffect]:
        return [effect for effect in prompt.effects if effect.break_id in self._ids]

    @cached_property
    def _ids(self) -> set[int]:
        return {found.id for found in self.breaks}


@dataclass(frozen=True)
class FixWith(Change):
    """A prompt fix and a change of setup that gain only together."""

    fix: PromptFix
    setup_change: Change

    @property
    def kind(self) -> str:
        return self.fix.kind

    def changed_setup(self, setup: Setup) -> Setup:
        return self.setup_change.changed_setup(setup)

    def changed_requests(self, workload: Workload) -> Workload:
        return self.fix.changed_requests(workload)
