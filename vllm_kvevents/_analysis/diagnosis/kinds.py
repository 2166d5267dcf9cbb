"""The kinds of break, and what is said of each."""

from typing import NamedTuple


class Kind(NamedTuple):
    """`reason` is coarser than the kind. `what` names the fault, and can start a sentence."""

    reason: str
    what: str
    fix: str


KINDS = {
    "changing_text": Kind(
        "edited",
        "Text that changes",
        "Keep it the same, or move it to the end of the last message. It is often a time, an id, "
        "a user's name or retrieved text.",
    ),
    "added_text": Kind(
        "edited",
        "Text added before what was already sent",
        "Only append: put new notes, counters and results after the history, and give all tools "
        "from the first turn on.",
    ),
    "trimmed_history": Kind(
        "edited",
        "Trimming the history",
        "Trim rarely, in large steps: drop many turns or tool results at once, and in between "
        "remove nothing, not even a tool.",
    ),
    "rewritten_history": Kind(
        "edited",
        "Rewriting an old message",
        "Send each old message exactly as it was first sent, with the same times and ids.",
    ),
    "dropped_tail": Kind(
        "edited",
        "Text that is dropped from the last message",
        "Leave what you add to a message, such as a reminder or retrieved text, in the history.",
    ),
    "changed_reply": Kind(
        "edited",
        "A reply that comes back changed",
        "Send each reply back as it was generated, with its thinking, its spaces and its tool "
        "calls' own JSON. If the chat template changes it, use one that does not.",
    ),
    "reordered": Kind(
        "reordered",
        "An order that changes",
        "Give tools, documents and JSON keys in a fixed order.",
    ),
    "salt": Kind(
        "salt",
        "Another cache salt",
        "Use one cache_salt for all requests that may share a cache, such as a tenant's.",
    ),
    "adapter": Kind(
        "adapter",
        "Another LoRA adapter",
        "Adapters cannot share blocks. Send each adapter's requests to the same servers.",
    ),
    "media": Kind(
        "media",
        "Another image or embedding before shared text",
        "Put images and audio after the shared text, and do not encode them anew.",
    ),
    "hashing": Kind(
        "hashing",
        "An engine that hashes differently",
        "Give all engines the same --prefix-caching-hash-algo, PYTHONHASHSEED, block size and "
        "adapter paths.",
    ),
    "below_one_block": Kind(
        "below_one_block",
        "A shared prefix that fills no block",
        "Make the shared prefix longer, or lower --block-size or --prefix-match-unit.",
    ),
    "speculation": Kind(
        "speculation",
        "The block that speculative decoding holds back",
        "This is a cost of speculative decoding. A smaller block makes it smaller.",
    ),
    "skipped_cache": Kind(
        "skipped_cache",
        "Not reading the cache",
        "Leave out prompt_logprobs and skip_reading_prefix_cache where they are not needed.",
    ),
    # Its fix depends on the engine. See retention.py.
    "not_retained": Kind("not_retained", "A window or Mamba state that was not kept", ""),
}
REASONS = tuple(dict.fromkeys(kind.reason for kind in KINDS.values()))
