"""With a tokenizer: in which message or tool a break lies, and the text around the break."""

import json
import re
from collections.abc import Callable
from itertools import dropwhile, product
from typing import NamedTuple

import msgspec

from ..._requests.request import Request
from ..._requests.token_text import as_token_ids, common_run
from .alignment import Edit
from .findings import Cause, Finding

Detokenize = Callable[[list[int]], str]

_TOKENS_AFTER = 4096  # enough for the rest of a tool's definition
_CHARS_BEFORE = 16_384  # and for its start
_MAX_NAME = 64
_CONTEXT_TOKENS = 24
_MAX_CHANGED_TOKENS = 48
_LINE_TOKENS = 96  # on each side of a difference
_OPENING_WORDS = 8
_MOST_TOKENS_OF_A_LETTER = 4
_BROKEN_LETTER = "\N{REPLACEMENT CHARACTER}"
# A special token with the role after it, or the sandbox's plain header.
_MARKUP = re.compile(
    r"(?:<[|\uff5c][^<>]{1,32}>|<(?:bos|s|start_of_turn|end_of_turn)>|\[/?[A-Z_]{4,16}\])"
    r"(?:(?:system|developer|user|assistant|model)\b)?|^(?:system|user|assistant): ",
    re.MULTILINE,
)

# How the common chat templates open a message. The first that a prompt has is its template's.
_HEADERS = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        # ChatML. Qwen puts several tools' results into one user message.
        r"(?:<\|im_start\|>user\n|(?<=</tool_response>)\n)<(tool)_response>|<\|im_start\|>(\w+)",
        r"<\|(?:start_header_id|header_start|start)\|>(\w+)",  # Llama and gpt-oss
        r"(?:<start_of_turn>|<\|turn>)(\w+)",  # Gemma
        r"<\|(system|user|assistant|observation|tool)\|>",  # GLM and Phi
        # DeepSeek, whose system message may have no header.
        r"(?<=\A<\uff5c)(begin)\S{12}\uff5c>(?!<\uff5c)|<\uff5c(System|User|Assistant)\uff5c>",
        # Mistral, whose replies have none.
        r"\[(SYSTEM_PROMPT|INST|TOOL_RESULTS)\]|\[(/INST|/TOOL_RESULTS)\](?!\[INST|\[TOOL_RES)",
        r"^(system|developer|user|assistant|tool): (?!\{\"type\": \"function\")",  # the sandbox
    )
]
_ROLE_OF = {
    **dict.fromkeys(("developer", "system_prompt", "begin"), "system"),
    **dict.fromkeys(("model", "/inst", "/tool_results"), "assistant"),
    **dict.fromkeys(("ipython", "observation", "functions", "tool_results"), "tool"),
    "inst": "user",
}
_JSON_TOOL = re.compile(r'\{\s*"(?:type"\s*:\s*"function"|function"|name")')
_OTHER_TOOL = re.compile(
    r"(?<=\n\n)(?://.*\n)*type ([\w.-]+) = (?s:.*?)=> any;"  # gpt-oss
    r"|<\|tool>declaration:([\w.-]+)(?s:.*?)<tool\|>"  # Gemma
    r"|<function>\n<name>([\w.-]+)</name>(?s:.*?)</function>"  # Qwen's coders
)
_read_json = json.JSONDecoder().raw_decode


class Place(NamedTuple):
    """A tool's definition, by the tool's name. Or else a message, by its number and its role."""

    tool: str | None = None
    message: int = 0
    role: str = ""


class Diff(msgspec.Struct):
    """The text around a difference between two prompts. Each part is cut to a few dozen tokens.

    Attributes:
        before: the text before the difference.
        earlier: what the earlier request has there.
        this: what this request has there.
        after: the text after a short difference.
        line: the whole line of this request in which the difference starts.
        costs: the start of the shared text after that line, which is computed again.
    """

    before: str
    earlier: str
    this: str
    after: str
    line: str = ""
    costs: str = ""


def diff_at(finding: Finding, cause: Cause, detokenize: Detokenize) -> Diff | None:
    """The text around one cause of a finding. None if no token differs there."""
    edit = cause.edit
    if edit is None or cause.kind == "media":
        token = finding.token if cause is finding.causes[0] else None
        if token is None:
            return None
        edit = Edit(token, token + _MAX_CHANGED_TOKENS, token, token + _MAX_CHANGED_TOKENS, 0)
    prompt, earlier = finding.request, finding.earlier

    def known(request: Request, start: int, end: int) -> str:
        return request.all_text()[max(start, request.hidden_tokens) : end]

    before = known(prompt, edit.start - _CONTEXT_TOKENS, edit.start)
    theirs = known(earlier, edit.earlier_start, edit.earlier_end)
    ours = known(prompt, edit.start, edit.end)
    after = ""
    if max(len(ours), len(theirs)) <= _MAX_CHANGED_TOKENS:
        after = known(prompt, edit.end, edit.end + min(edit.matched, _CONTEXT_TOKENS))
    # One character can take several tokens, so only whole stretches are decoded.
    whole_theirs, whole_ours = (
        words_of(before + changed[:_MAX_CHANGED_TOKENS] + after, detokenize)
        for changed in (theirs, ours)
    )
    start = _common_start(whole_theirs, whole_ours, words_of(before, detokenize))
    ends = (text[start:][::-1] for text in (whole_theirs, whole_ours))
    shared_end = _common_start(*ends, words_of(after, detokenize)[::-1])
    their_end, our_end = len(whole_theirs) - shared_end, len(whole_ours) - shared_end
    diff = Diff(
        whole_ours[:start],
        whole_theirs[start:their_end],
        whole_ours[start:our_end],
        whole_ours[our_end:],
    )

    lead = known(prompt, edit.start - _LINE_TOKENS, edit.start)
    around = words_of(lead + known(prompt, edit.start, edit.start + _LINE_TOKENS), detokenize)
    position = _common_start(around, words_of(lead, detokenize))
    line_start = around.rfind("\n", 0, position) + 1
    diff.line = _without_markup(around[line_start:].lstrip("\n").partition("\n")[0])
    shared = words_of(
        known(prompt, edit.end, edit.end + min(edit.matched, _LINE_TOKENS)), detokenize
    )
    rest_of_line, _, next_lines = shared.partition("\n")
    is_in_line = len(ours) <= _MAX_CHANGED_TOKENS and _without_markup(next_lines)
    diff.costs = _without_markup(next_lines if is_in_line else f"{rest_of_line}\n{next_lines}")
    return diff


def words_of(tokens: str, detokenize: Detokenize) -> str:
    """The text of some tokens, less any character at its ends of which they have only a part."""
    text = ""
    for start, cut in sorted(product(range(_MOST_TOKENS_OF_A_LETTER), repeat=2), key=sum):
        token_ids = as_token_ids(tokens[start : len(tokens) - cut])
        words = detokenize(token_ids) if token_ids else ""
        if _BROKEN_LETTER not in words:
            return words
        text = text or words
    return text.strip(_BROKEN_LETTER)


def opening_words(tokens: str, detokenize: Detokenize) -> str:
    """The first words of a prompt, without the chat template's markup."""
    return " ".join(_without_markup(words_of(tokens, detokenize)).split()[:_OPENING_WORDS])[
        :_MAX_NAME
    ]


def _common_start(first: str, *others: str) -> int:
    return min(common_run(first, 0, other, 0) for other in others)


def _without_markup(text: str) -> str:
    return " ".join(_MARKUP.sub(" ", text).split())


def place_of(request: Request, token: int, detokenize: Detokenize) -> Place | None:
    """Where a position of the prompt lies as the user sees it. None if that cannot be told."""
    text = request.text
    before = detokenize(as_token_ids(text[min(token, request.hidden_tokens) : token]))
    whole = before + detokenize(as_token_ids(text[token : token + _TOKENS_AFTER]))
    start = max(0, len(before) - _CHARS_BEFORE)
    tool = _tool_at(whole[start:], len(before) - start)
    if tool is not None:
        return Place(tool=tool[:_MAX_NAME])
    return None if request.hidden_tokens else _message_at(whole, len(before))


def _tool_at(text: str, position: int) -> str | None:
    for match in _OTHER_TOOL.finditer(text):
        if match.start() <= position < match.end():
            return match[match.lastindex or 0]
    starts = [match.start() for match in _JSON_TOOL.finditer(text) if match.start() <= position]
    for start in reversed(starts):  # the innermost first, which may be a parameter called "name"
        try:
            value, end = _read_json(text, start)
        except (ValueError, RecursionError):
            continue
        tool = value.get("function", value)
        is_tool = isinstance(tool, dict) and "description" in tool
        if is_tool and isinstance(tool.get("name"), str) and position < end:
            return str(tool["name"])
    return None


def _message_at(text: str, position: int) -> Place | None:
    header = next((pattern for pattern in _HEADERS if pattern.search(text)), None)
    opened = [tag for tag in header.finditer(text) if tag.start() <= position] if header else []
    names = [match[match.lastindex or 0].lower() for match in opened]
    roles = [_ROLE_OF.get(name, name) for name in names]
    if not roles:
        return None
    # A template may put system messages of its own before the user's.
    number = (roles[0] == "system") + len(list(dropwhile("system".__eq__, roles)))
    return Place(message=number, role=roles[-1][:_MAX_NAME])
