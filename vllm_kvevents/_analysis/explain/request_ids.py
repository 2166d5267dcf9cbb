"""From the id that a client saw to the ids that engines report.

vLLM puts its API's name before a client's own id, and after it a prompt's index and eight random
digits. With `n` above 1, a choice's index comes first. The plugin then cuts ids that are too long.
"""

import re

_CHOICE = r"(?:\d+_)?"
_API = r"(?:[a-z]+|generate-tokens|generative-scoring)-"
_RANDOM = r"(?:-[0-9a-f]{8})?"
_CUT = re.compile(r"(.{27,})~[0-9a-f]{16}", re.DOTALL)
_CUT_BYTES = range(125, 129)  # a character may have been dropped at the cut
_CUT_SUFFIX = re.compile(r"(?:[-_]\d*)?(?:-[0-9a-f]{0,8})?")
_LEADS = (re.compile(""), re.compile(_CHOICE), re.compile(_CHOICE + _API))

CUT_SHORT = 4


class IdMatcher:
    def __init__(self, wanted: str) -> None:
        self._wanted = wanted
        text = re.escape(wanted)
        # A chat's prompts are numbered with "_". So chatcmpl-a-1 is no part of chatcmpl-a.
        index = r"(?:_\d+)?" if wanted.startswith("chatcmpl-") else r"(?:[-_]\d+)?"
        self._forms = [
            re.compile(pattern)
            for pattern in (
                text,
                rf"{_CHOICE}{text}{index}{_RANDOM}",
                rf"{_CHOICE}(?:chatcmpl-{text}(?:_\d+)?|cmpl-{text}-\d+){_RANDOM}",
                rf"{_CHOICE}(?!(?:chat)?cmpl-){_API}{text}{index}{_RANDOM}",
            )
        ]

    def distance(self, engine_id: str) -> int | None:
        """0 for the very same id, more for each looser reading of it, None for another id."""
        if self._wanted in engine_id:
            for distance, form in enumerate(self._forms):
                if form.fullmatch(engine_id):
                    return distance
        if "~" in engine_id and len(engine_id.encode()) in _CUT_BYTES:
            cut = _CUT.fullmatch(engine_id)
            if cut and self._starts(cut[1]):
                return CUT_SHORT
        return None

    def _starts(self, head: str) -> bool:
        wanted = self._wanted
        rests = (head[found.end() :] for lead in _LEADS if (found := lead.match(head)))
        return any(
            wanted.startswith(rest)
            or (rest.startswith(wanted) and _CUT_SUFFIX.fullmatch(rest, len(wanted)))
            for rest in rests
            if rest
        )
