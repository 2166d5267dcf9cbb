"""Says where a token lies as the user sees it: in which message, or in which tool."""

import json
import re
from collections.abc import Callable

from ..._requests.request import Request
from ..._requests.token_text import as_token_ids

Detokenize = Callable[[list[int]], str]

_TOKENS_AFTER = 2048  # enough for the rest of a tool's definition
_TOKENS_INTO = 2  # a break at the very start of a header or a definition belongs to that one
_MAX_NAME = 64
_ROLES = "system|developer|user|assistant|tool"
# How the common chat templates open a message. The first that a prompt has is its template's.
_HEADERS = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        r"(?:<\|im_start\|>user\n|(?<=</tool_response>)\n)<(tool)_response>|<\|im_start\|>(\w+)",
        r"<\|start_header_id\|>(\w+)",
        r"<\|header_start\|>(\w+)",
        r"<start_of_turn>(\w+)",
        r"<\|start\|>(\w+)",
        r"<\|(system|user|assistant|observation|tool)\|>",
        r"\[(SYSTEM_PROMPT|INST|TOOL_RESULTS)\]|\[(/INST|/TOOL_RESULTS)\](?!\[INST|\[TOOL_RES)",
        rf"^({_ROLES}): (?!\{{\"type\": \"function\")",
    )
]
_ROLE_OF = {
    "model": "assistant",
    "ipython": "tool",
    "observation": "tool",
    "functions": "tool",
    "SYSTEM_PROMPT": "system",
    "INST": "user",
    "TOOL_RESULTS": "tool",
    "/INST": "assistant",
    "/TOOL_RESULTS": "assistant",
}
_DEFINITION = re.compile(r'\{\s*"(?:type"\s*:\s*"function"|function"|name")')
_read_json = json.JSONDecoder().raw_decode


def place_of(request: Request, token: int, detokenize: Detokenize) -> str | None:
    """Such as "message 3 (user)" or "the tool search". None if the template is not a known one."""
    if request.hidden:
        return None
    text = request.text
    before = detokenize(as_token_ids(text[:token]))
    whole = before + detokenize(as_token_ids(text[token : token + _TOKENS_AFTER]))
    return _tool_at(whole, len(before)) or _message_at(whole, len(before))


def _tool_at(text: str, position: int) -> str | None:
    starts = [match.start() for match in _DEFINITION.finditer(text)]
    for start in reversed([start for start in starts if start <= position + _TOKENS_INTO][-3:]):
        try:
            value, end = _read_json(text, start)
        except (ValueError, RecursionError):
            continue
        tool = value.get("function", value)
        is_definition = isinstance(tool, dict) and "description" in tool and "name" in tool
        if is_definition and position < end:
            return f"the tool {str(tool['name'])[:_MAX_NAME]}"
    return None


def _message_at(text: str, position: int) -> str | None:
    header = next((each for each in _HEADERS if each.search(text)), None)
    if header is None:
        return None
    opened = [match for match in header.finditer(text) if match.start() <= position]
    if not opened:
        return None
    role = opened[-1][opened[-1].lastindex or 0]
    return f"message {len(opened)} ({_ROLE_OF.get(role, role)[:_MAX_NAME]})"
