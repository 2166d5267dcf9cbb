"""With a tokenizer: in which message or tool a break lies, and the text around the break."""

import json
import re
from collections.abc import Callable
from itertools import dropwhile
from typing import NamedTuple

import msgspec

from ..._requests.request import Request
from ..._requests.token_text import as_token_ids
from .alignment import Edit
from .findings import Cause, Finding

Detokenize = Callable[[list[int]], str]

_TOKENS_AFTER = 4096  # enough for the rest of a tool's definition
_CHARS_BEFORE = 16_384  # and for its start
_MAX_NAME = 64
_CONTEXT_TOKENS = 24
_MAX_CHANGED_TOKENS = 48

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
    """The text around a difference between two prompts. Each part is cut to a few dozen tokens."""

    before: str
    earlier: str
    this: str
    after: str


def diff_at(finding: Finding, cause: Cause, detokenize: Detokenize) -> Diff | None:
    """The text around one cause of a finding. None if no token differs there."""
    edit = cause.edit
    if edit is None or cause.kind == "media":
        token = finding.token if cause is finding.causes[0] else None
        if token is None:
            return None
        edit = Edit(token, token + _MAX_CHANGED_TOKENS, token, token + _MAX_CHANGED_TOKENS, 0)
    prompt = finding.request
    before = prompt.text[max(prompt.hidden_tokens, edit.start - _CONTEXT_TOKENS) : edit.start]
    earlier = finding.earlier.all_text()[edit.earlier_start : edit.earlier_end]
    this = prompt.text[edit.start : edit.end]
    after = ""
    if max(len(this), len(earlier)) <= _MAX_CHANGED_TOKENS:
        after = prompt.text[edit.end : edit.end + min(edit.matched, _CONTEXT_TOKENS)]
    parts = (before, earlier[:_MAX_CHANGED_TOKENS], this[:_MAX_CHANGED_TOKENS], after)
    return Diff(*(detokenize(as_token_ids(part)) if part else "" for part in parts))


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
    header = next((each for each in _HEADERS if each.search(text)), None)
    opened = [each for each in header.finditer(text) if each.start() <= position] if header else []
    names = [match[match.lastindex or 0].lower() for match in opened]
    roles = [_ROLE_OF.get(name, name) for name in names]
    if not roles:
        return None
    # A template may put system messages of its own before the user's.
    number = (roles[0] == "system") + len(list(dropwhile("system".__eq__, roles)))
    return Place(message=number, role=roles[-1][:_MAX_NAME])
