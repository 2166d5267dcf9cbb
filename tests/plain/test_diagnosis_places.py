"""Where a break lies, under the markup of common chat templates. A `^` marks the token."""

import pytest

from vllm_kvevents._analysis.diagnosis.places import place_of
from vllm_kvevents._report.breaks import where_of
from vllm_kvevents._requests.request import Request

CHATML = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
TOOL = '{"type": "function", "function": {"name": "%s", "description": "%s", "parameters": %s}}\n'
RESULTS = "<|im_start|>user\n<tool_response>\n1\n</tool_response>\n<tool_response>\n^2"
BAR = "\N{FULLWIDTH VERTICAL LINE}"
DEEPSEEK = (
    f"<{BAR}begin\u2581of\u2581sentence{BAR}>Be brief.<{BAR}User{BAR}>Hi<{BAR}Assistant{BAR}>"
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (CHATML.replace("brief", "^brief"), "message 1 (system)"),
        (CHATML + "^<|im_start|>assistant\n", "message 3 (assistant)"),
        (CHATML + "<|im_start|>assistant\n<|im_end|>\n" + RESULTS, "message 5 (tool)"),
        (CHATML.replace("Hi", "\nuser: ^quoted"), "message 2 (user)"),
        (
            "<|start_header_id|>user<|end_header_id|>a<|start_header_id|>ipython^",
            "message 2 (tool)",
        ),
        ("<|start|>system<|end|><|start|>developer<|end|><|start|>user^", "message 2 (user)"),
        ("<|turn>user\nHi<turn|>\n<|turn>model\n^", "message 2 (assistant)"),
        ("[SYSTEM_PROMPT]a[/SYSTEM_PROMPT][INST]b[/INST]c^", "message 3 (assistant)"),
        (DEEPSEEK + "^", "message 3 (assistant)"),
        (TOOL % ("a", "x", "{}") + TOOL % ("^b", "y", "{}"), "the tool b"),
        (TOOL % ("a", "x", '{"name": {"description": "^z"}, "description": "w"}'), "the tool a"),
        ("<|im_start|>system\n" + TOOL % ("a", "x", "{}") + "^", "message 1 (system)"),
        (
            CHATML + '<|im_start|>assistant\n{"name": "a", "arguments":^ {}}',
            "message 3 (assistant)",
        ),
        ("{\n\n// x\ntype a = () => any;\n\n// ^y\ntype b = () => any;", "the tool b"),
        ("<|tool>declaration:a{}<tool|><|tool>declaration:b{^}<tool|>", "the tool b"),
        ("<function>\n<name>a</name>\n^</function>", "the tool a"),
        ("A plain ^completion", None),
        ('{"name": ' + "[" * 5000 + "^", None),
    ],
)
def test_the_message_or_the_tool(text, expected):
    request = Request(request_id="r", number=0, call="r", text=text.replace("^", ""))
    place = place_of(request, text.index("^"), lambda ids: "".join(map(chr, ids)))
    assert where_of(place) == expected


def test_messages_are_not_counted_if_the_prompts_start_is_unknown():
    request = Request(request_id="r", number=0, call="r", text="?" * 16 + CHATML, hidden_tokens=16)
    assert place_of(request, 60, lambda ids: "".join(map(chr, ids))) is None
