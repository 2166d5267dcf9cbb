"""The kinds of break. `_report/breaks.py` has what is said of each."""

# Each kind's reason, which is coarser than the kind.
REASON_OF_KIND = {
    "changing_text": "edited",
    "added_text": "edited",
    "trimmed_history": "edited",
    "rewritten_history": "edited",
    "dropped_tail": "edited",
    "changed_reply": "edited",
    "moved_text": "edited",
    "varying_selection": "edited",
    "reordered": "reordered",
    "salt": "salt",
    "adapter": "adapter",
    "media": "media",
    "hashing": "hashing",
    "below_one_block": "below_one_block",
    "speculation": "speculation",
    "skipped_cache": "skipped_cache",
    "not_retained": "not_retained",
}
REASONS = tuple(dict.fromkeys(REASON_OF_KIND.values()))
