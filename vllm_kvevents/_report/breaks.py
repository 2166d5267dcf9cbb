"""The diagnosis in words: what each kind of break is, where it lies, and how to fix it."""

from typing import NamedTuple

import msgspec

from .._analysis.diagnosis.breaks import FoundBreak
from .._analysis.diagnosis.diagnoser import Diagnosed
from .._analysis.diagnosis.findings import Cause
from .._analysis.diagnosis.places import Place
from .._analysis.diagnosis.retention import Unretained
from .numbers import count_of

HASHING_BLINDS = "`other_server`, `other_tier` and `plan` cannot see across them."
USE_TOKENS = "Record with --tokens to learn where prompts diverge, and from which request."
# Every release takes None for every model. Since 0.36, a Mamba model refuses any other but 0.
_KEEP_ALL = "--prefix-cache-retention-interval None"
_SHARED_TEXT_FIRST = (
    "Put the shared text first: what all requests have, then what a user or a document has, then "
    "the history, and last what changes with each request."
)


class KindWords(NamedTuple):
    """`what` names a kind of break, and can start a sentence. `fix` says what usually helps."""

    what: str
    fix: str


KINDS = {
    "changing_text": KindWords(
        "Text that changes",
        "Keep it the same, or move it to the end of the last message. It is often a time, an id, "
        "a user's name or retrieved text.",
    ),
    "added_text": KindWords(
        "Text added before what was already sent",
        "Only append: put new notes, counters and results after the history, and give all tools "
        "from the first turn on.",
    ),
    "trimmed_history": KindWords(
        "Trimming the history",
        "Trim rarely, in large steps: drop many turns or tool results at once, and in between "
        "remove nothing, not even a tool.",
    ),
    "rewritten_history": KindWords(
        "Rewriting an old message",
        "Send each old message exactly as it was first sent, with the same times and ids.",
    ),
    "dropped_tail": KindWords(
        "Text that is dropped from the last message",
        "Leave what you add to a message, such as a reminder or retrieved text, in the history.",
    ),
    "changed_reply": KindWords(
        "A reply that comes back changed",
        "Send each reply back as it was generated, with its thinking, its spaces and its tool "
        "calls' own JSON. If the chat template changes it, use one that does not.",
    ),
    "moved_text": KindWords(
        "Text that moves to each new question",
        "Send a file or fixed instructions once, first in the prompt and before the history.",
    ),
    "varying_selection": KindWords(
        "A selection that changes",
        "The prompts pick from a small set, such as of tools. Always send all, in a fixed order.",
    ),
    "reordered": KindWords(
        "An order that changes",
        "Give tools, documents and JSON keys in a fixed order.",
    ),
    "salt": KindWords(
        "Another cache salt",
        "Use one cache_salt for all requests that may share a cache, such as a tenant's.",
    ),
    "adapter": KindWords(
        "Another LoRA adapter",
        "Adapters cannot share blocks. Send each adapter's requests to the same servers.",
    ),
    "media": KindWords(
        "Another image or embedding before shared text",
        "Put images and audio after the shared text, and do not encode them anew.",
    ),
    "hashing": KindWords(
        "An engine that hashes differently",
        "Give all engines the same --prefix-caching-hash-algo, PYTHONHASHSEED, block size and "
        "adapter paths.",
    ),
    "below_one_block": KindWords(
        "A shared prefix that fills no block",
        "Make the shared prefix longer, or the blocks smaller. A Mamba hybrid's blocks cannot be "
        "made smaller: it needs --prefix-match-unit, and a call with the shared prefix alone.",
    ),
    "speculation": KindWords(
        "The block that speculative decoding holds back",
        "This is a cost of speculative decoding. A smaller block makes it smaller.",
    ),
    "skipped_cache": KindWords(
        "Not reading the cache",
        "Leave out prompt_logprobs and skip_reading_prefix_cache where they are not needed.",
    ),
    # The fix depends on the engine. See `retention_fix`.
    "not_retained": KindWords("A window or Mamba state that was not kept", ""),
}


class Break(msgspec.Struct):
    """Requests that missed for one cause, which one change would fix.

    Attributes:
        reason: `edited` for the kinds from `changing_text` to `varying_selection`, and otherwise
            the same as `kind`.
        token: for `edited` and `reordered`, the earliest position at which any request has it.
        requests: how many requests have the break.
        matched_tokens: how many tokens match again after the break, on average.
        lost_tokens: how many fewer tokens would be computed, once this break and `needs` are fixed.
        request_id: the latest of the requests, to give to `explain`.
        id: the break's name within this diagnosis.
        kind: one of `KINDS`.
        fix: what usually helps.
        alone_tokens: the part of `lost_tokens` that fixing this break alone would gain.
        needs: the ids of the breaks that stand before most lost tokens. They gain only together.
        edit: for `edited`, the most common of `replaced`, `inserted` and `removed`.
        group: for `not_retained`, the index of the KV cache group.
        where: with a tokenizer, the message or the tool that `token` is in. Messages count from 1,
            as the chat template renders them. None unless the template has the markup of ChatML,
            Llama, gpt-oss, Gemma, GLM, Phi, DeepSeek or Mistral.
        most_tokens: `lost_tokens`, and what sending a dropped text once and first gains besides.
        first_seen: the Unix time of the first request with the break, if the input has times.
    """

    reason: str
    token: int | None
    requests: int
    matched_tokens: int
    lost_tokens: int
    request_id: str
    id: int
    kind: str
    fix: str
    alone_tokens: int
    needs: list[int]
    edit: str | None
    group: int | None
    where: str | None
    most_tokens: int = 0
    first_seen: float | None = None


class App(msgspec.Struct):
    """The requests that have one tag, or whose prompts open alike.

    Attributes:
        name: the tag. Otherwise, with a tokenizer, the first words of its prompts, or a number.
        requests: how many requests the app had.
        prompt_tokens: the tokens of their prompts.
        hit_tokens: the part of those tokens that hit.
        repeated_tokens: the computed tokens whose text an earlier request had, at any position.
    """

    name: str
    requests: int
    prompt_tokens: int
    hit_tokens: int
    repeated_tokens: int


class Diagnosis(msgspec.Struct):
    """Why prompts missed.

    The diagnosis finds each prompt's repeated text, and then the earlier request that the prompt
    follows or is most like. A short field, a reordering and an edit within a conversation are
    breaks for certain. Other shared text is a break if at least three of an app's conversations
    have it, it makes 1.5% of the app's tokens, and it does not come in new combinations. Between
    two conversations, an edit counts only if 32 to 128 tokens match after it, because fewer may be
    a template's boilerplate. The decode half of a call is not diagnosed.

    Earlier requests are remembered up to `--history` blocks. Past that, the older half is
    forgotten, and `notes` says so.

    Attributes:
        cold: the cold tokens by kind, which add up to all cold tokens. None stands for "unknown",
            and those tokens are then under `unexplained`. Besides each break's `reason`, the keys
            are `generated` (replies), `new_content` and `evicted_elsewhere` (another engine had
            the blocks, and lost them).
        breaks: the costliest breaks, and any that they need. None without tokens to compare.
        notes: what the diagnosis could not see.
        apps: the apps that computed most, and then all others together.
    """

    cold: dict[str, int | None]
    breaks: list[Break] | None
    notes: list[str]
    apps: list[App] = []


def diagnosis_of(diagnosed: Diagnosed) -> Diagnosis:
    """The diagnosis as `report` gives it."""
    notes = [USE_TOKENS] if diagnosed.needs_tokens else []
    if diagnosed.unrooted_requests:
        notes.append(
            f"{count_of(diagnosed.unrooted_requests, 'request')} could not be diagnosed, because "
            "the input does not show the prompt's start."
        )
    if diagnosed.has_forgotten:
        notes.append(
            "Each prompt was compared only with the latest ones. Raise --history for more."
        )
    if diagnosed.hashes_differ:
        notes.append(f"Some engines give the same tokens different hashes. {HASHING_BLINDS}")
    breaks = None if diagnosed.breaks is None else list(map(break_of, diagnosed.breaks))
    return Diagnosis(diagnosed.cold, breaks, notes, apps_of(diagnosed))


def apps_of(diagnosed: Diagnosed) -> list[App]:
    """The apps, with their names."""
    apps = []
    for number, (owner, totals, opening) in enumerate(diagnosed.apps, 1):
        name = (
            owner.tag or (f'"{opening}..."' if opening else f"app {number}") if owner else "others"
        )
        tokens = (totals.prompt_tokens, totals.hit_tokens, totals.repeated_tokens)
        apps.append(App(name, totals.requests, *tokens))
    return apps


def break_of(found: FoundBreak) -> Break:
    """A break with its words."""
    return Break(
        reason=found.first.reason,
        token=found.token,
        requests=found.requests,
        matched_tokens=found.matched_tokens,
        lost_tokens=found.lost_tokens,
        request_id=found.request_id,
        id=found.id,
        kind=found.kind,
        fix=best_fix(found),
        alone_tokens=found.alone_tokens,
        needs=list(found.needs),
        edit=found.change,
        group=found.unretained.group if found.unretained else None,
        where=where_of(found.place),
        most_tokens=found.most_tokens,
        first_seen=found.first_seen or None,
    )


def name_of(found: Break) -> str:
    """What a break is and where it lies, to go on a sentence with."""
    what = in_lower_case(KINDS[found.kind].what)
    if found.where is not None:
        return f"{what} in {found.where}"
    return what if found.token is None else f"{what} at token {found.token:,}"


def in_lower_case(sentence: str) -> str:
    """The sentence with a small first letter, to go on another sentence with."""
    return sentence[:1].lower() + sentence[1:]


def where_of(place: Place | None) -> str | None:
    """Such as "message 3 (user)" or "the tool search"."""
    if place is None:
        return None
    if place.tool is not None:
        return f"the tool {place.tool}"
    return f"message {place.message} ({place.role})"


def best_fix(found: FoundBreak) -> str:
    """What helps most against a break. Text that is dropped and sent again is best sent once."""
    return KINDS["moved_text"].fix if found.most_tokens > found.lost_tokens else fix_of(found.first)


def fix_of(cause: Cause) -> str:
    """What usually helps against a cause."""
    if cause.unretained:
        return retention_fix(cause.unretained)
    if cause.shares_all and cause.kind == "changing_text":
        return _SHARED_TEXT_FIRST
    return KINDS[cause.kind].fix


def retention_fix(unretained: Unretained) -> str:
    """How to have a hybrid model keep the window or the state that it lacked."""
    if unretained.needs_room:
        return (
            "It had been evicted, since vLLM frees a window's blocks and Mamba states before those "
            "of full attention. Give the cache more memory, or a CPU tier."
        )
    if unretained.step_tokens is None:
        return (
            f"Serve with {_KEEP_ALL}, so that every window is kept. That takes more memory, and "
            "can lose in a full cache, so let `check` replay it first."
        )
    flags = f"--max-num-batched-tokens {unretained.step_tokens}"
    if not unretained.keeps_all:
        flags = f"{_KEEP_ALL} {flags}"
    return (
        "A Mamba state is kept where a prompt ends, and where an earlier request has missed. Send "
        f"the shared prefix once as a prompt of its own. Or serve with {flags} to keep one after "
        "each step, which takes more memory and slows long prefills."
    )
