"""Says where a token lies as the user sees it: in which message, or in which tool."""

import json
import re
from collections.abc import Callable
from itertools import dropwhile

from ..._requests.request import Request
from ..._requests.token_text import as_token_ids

Detokenize = Callable[[list[int]], str]

_TOKENS_AFTER = 4096  # enough for the rest of a tool's definition
_CHARS_BEFORE = 16_384  # and for its start
_MAX_NAME = 64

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


def place_of(request: Request, token: int, detokenize: Detokenize) -> str | None:
    """Such as "message 3 (user)" or "the tool search". None if that cannot be told."""
    text = request.text
    before = detokenize(as_token_ids(text[min(token, request.hidden) : token]))
    whole = before + detokenize(as_token_ids(text[token : token + _TOKENS_AFTER]))
    start = max(0, len(before) - _CHARS_BEFORE)
    tool = _tool_at(whole[start:], len(before) - start)
    if tool is not None:
        return f"the tool {tool[:_MAX_NAME]}"
    return None if request.hidden else _message_at(whole, len(before))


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


def _message_at(text: str, position: int) -> str | None:
    header = next((each for each in _HEADERS if each.search(text)), None)
    opened = [each for each in header.finditer(text) if each.start() <= position] if header else []
    names = [match[match.lastindex or 0].lower() for match in opened]
    roles = [_ROLE_OF.get(name, name) for name in names]
    if not roles:
        return None
    # A template may put system messages of its own before the user's.
    number = (roles[0] == "system") + len(list(dropwhile("system".__eq__, roles)))
    return f"message {number} ({roles[-1][:_MAX_NAME]})"
