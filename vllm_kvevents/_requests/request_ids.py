"""From the id that a client saw to the ids that engines report.

An engine's id is the API's name, the client's id, the prompt's index and eight random digits, as
in `cmpl-mine-0-8f3a2c1d`. With `n` above 1, a choice's index comes first. Beam search makes a
request for each step and beam, with random digits for the step. The plugin cuts ids that are too
long.
"""

import re

_CHOICE = r"(?:\d+_)?"
_API = r"(?:[a-z]+|generate-tokens|generative-scoring)-"
_RANDOM = r"(?:-[0-9a-f]{16,32}-beam-\d+)?(?:-[0-9a-f]{8})?"
# What may come before the client's id.
_PREFIXES = (re.compile(""), re.compile(_CHOICE), re.compile(_CHOICE + _API))

# An id that the plugin has cut: the start of the id, "~" and a digest.
_CUT_ID = re.compile(r"(.{27,})~[0-9a-f]{16}", re.DOTALL)
_CUT_ID_BYTES = range(125, 129)  # a character may have been dropped at the cut
# What is left of the prompt's index and the random digits if the cut fell among them.
_CUT_SUFFIX = re.compile(r"(?:[-_]\d*)?(?:-[0-9a-f]{0,32})?(?:-[beam]{0,4}(?:-[-0-9a-f]*)?)?")

# The distance of an id that was cut, and so matches only by its start. No match is looser.
CUT_SHORT = 4


class IdMatcher:
    """Recognises the engines' ids for `wanted`, an id that a client sent or was given."""

    def __init__(self, wanted: str) -> None:
        self._wanted = wanted
        text = re.escape(wanted)
        # A chat's prompts are numbered with "_". So chatcmpl-a-1 is no part of chatcmpl-a.
        index = r"(?:_\d+)?" if wanted.startswith("chatcmpl-") else r"(?:[-_]\d+)?"
        patterns = (  # from the closest match to the loosest
            text,
            rf"{_CHOICE}{text}{index}{_RANDOM}",
            rf"{_CHOICE}(?:chatcmpl-{text}(?:_\d+)?|cmpl-{text}-\d+){_RANDOM}",
            rf"{_CHOICE}(?!(?:chat)?cmpl-){_API}{text}{index}{_RANDOM}",
        )
        self._forms = [re.compile(pattern) for pattern in patterns]

    def distance(self, engine_id: str) -> int | None:
        """0 for the wanted id itself, more for a looser match, and None for no match."""
        if self._wanted in engine_id:
            for distance, form in enumerate(self._forms):
                if form.fullmatch(engine_id):
                    return distance
        if "~" in engine_id and len(engine_id.encode()) in _CUT_ID_BYTES:
            cut = _CUT_ID.fullmatch(engine_id)
            if cut and self._could_start_with(cut[1]):
                return CUT_SHORT
        return None

    def _could_start_with(self, kept: str) -> bool:
        """Whether an engine's id for the wanted request could start with `kept`."""
        for pattern in _PREFIXES:
            prefix = pattern.match(kept)
            if prefix is None:
                continue
            rest = kept[prefix.end() :]
            if not rest:
                continue
            if self._wanted.startswith(rest):
                return True
            if rest.startswith(self._wanted) and _CUT_SUFFIX.fullmatch(rest, len(self._wanted)):
                return True
        return False
