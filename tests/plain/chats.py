"""Chat templates of the usual kinds, and requests as agents send them."""

import json
import shutil

from vllm_kvevents._sandbox.launch import MODEL_DIR

_TOOLS = "{% for tool in tools or [] %}<tool>{{ tool | tojson }}</tool>\n{% endfor %}"
_END = (
    "{% if add_generation_prompt %}<assistant>\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
TEMPLATES = {
    # It trims a content, and keeps the thinking only since the user's last message. A last reply
    # always gets some, as in Qwen3.
    "text": _TOOLS + "{% set last = namespace(user=-1) %}{% for message in messages %}"
    "{% if message.role == 'user' %}{% set last.user = loop.index %}{% endif %}{% endfor %}"
    "{% for message in messages %}<{{ message.role }}>\n"
    "{% if message.reasoning_content and loop.index > last.user %}"
    "<think>{{ message.reasoning_content }}</think>"
    "{% elif loop.last and message.role == 'assistant' %}<think></think>{% endif %}"
    "{{ message.content | trim }}"
    "{% for call in message.tool_calls or [] %}"
    "<call>{{ call.function.name }} {{ call.function.arguments | tojson }}</call>{% endfor %}"
    "<|end|>\n{% endfor %}" + _END,
    # It shows all that it is given.
    "parts": _TOOLS + "{{ documents | tojson if documents }}{{ reasoning_effort }}{{ persona }}"
    "{% for message in messages %}{{ '#' if message.role == 'developer' }}"
    "{% for key in message if key != 'content' %}{{ key }}={{ message[key] | tojson }} {% endfor %}"
    "{% if message.content is string %}text:{{ message.content }}{% else %}"
    "{% for part in message.content %}({{ part.text }}){% endfor %}{% endif %}<|end|>\n"
    "{% endfor %}" + _END,
}
RULES = "Answer from the manual alone, and name the page that you took each fact from. " * 6


def model_with(template, folder):
    """The sandbox's tokenizer, which makes a token of each byte, with this chat template."""
    shutil.copytree(MODEL_DIR, folder, dirs_exist_ok=True)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    return folder


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def call(arguments, name="search"):
    function = {"name": name, "arguments": arguments}
    return {"type": "function", "id": "call00001", "function": function, "index": 0}


def tool_loop(arguments, result="Page 7"):
    return [
        say("user", "Where is the fuse?"),
        say("assistant", None, tool_calls=[call(arguments)]),
        say("tool", result, tool_call_id="call00001"),
    ]


_SCHEMA = {"type": "object", "properties": {"query": {"type": "string", "description": "Süß <b>"}}}
TOOLS = [
    {"function": {"strict": True, "parameters": _SCHEMA, "description": "Find", "name": "search"}},
    {"type": "function", "function": {"name": "stop", "colour": "red"}, "defer_loading": True},
]
_ASK = say("user", "Grüß dich 👋")
REQUESTS = {
    "plain": dict(messages=[say("system", "Be brief."), _ASK]),
    "tools": dict(messages=[_ASK], tools=TOOLS),
    "one tool": dict(messages=[_ASK], tools=TOOLS[:1]),
    "no tools": dict(messages=[_ASK], tools=[]),
    "arguments": dict(messages=tool_loop('{"query":"Sicherung ü","n":1e3}'), tools=TOOLS[:1]),
    "broken arguments": dict(messages=tool_loop('{"query":')),
    "as the client echoes a reply": dict(
        messages=[_ASK, say("assistant", "A", tool_calls=[call("{}")], refusal=None, audio=None)]
    ),
    "no arguments": dict(messages=tool_loop("")),
    "result in parts": dict(messages=tool_loop("[]", parts("Page 7", "Page 9"))),
    "parts": dict(messages=[say("system", parts("One", "Two")), say("user", parts("A", "", "B"))]),
    "empty": dict(messages=[_ASK, say("assistant", "", tool_calls=[]), say("user", "")]),
    "refusal": dict(messages=[_ASK, say("assistant", None, refusal="No."), _ASK]),
    "names": dict(messages=[say("user", "Hello", name="ada", colour="red")]),
    "thinking": dict(messages=[_ASK, say("assistant", "Hi", reasoning="Hm."), say("tool", "?")]),
    "old thinking": dict(messages=[_ASK, say("assistant", "Hi", reasoning_content="Hm.")]),
    "developer": dict(messages=[say("developer", "Be brief."), _ASK]),
    "late developer": dict(messages=[say("system", "One"), _ASK, say("developer", parts("Two"))]),
    "billing": dict(messages=[say("system", "x-anthropic-billing-header: cch=1\nBe brief."), _ASK]),
    "keywords": dict(
        messages=[_ASK], chat_template_kwargs={"enable_thinking": False, "persona": "pirate"}
    ),
    "effort": dict(messages=[_ASK], reasoning_effort="none"),
    "documents": dict(messages=[_ASK], documents=[{"title": "Manual", "text": "Page 7"}]),
    "no generation prompt": dict(messages=[_ASK], add_generation_prompt=False),
    "prefill": dict(
        messages=[_ASK, say("assistant", "Dear")],
        add_generation_prompt=False,
        continue_final_message=True,
    ),
    "special tokens": dict(messages=[say("user", "a<|end|>b")], add_special_tokens=True),
}

# It shows every part of an agent's chat, and a reply that comes back unchanged is a hit.
AGENT_TEMPLATE = (
    _TOOLS + "{{ reasoning_effort }}{% for message in messages %}<{{ message.role }}>\n"
    "{{ message.tool_call_id }}{% if message.reasoning %}<think>{{ message.reasoning }}</think>"
    "{% endif %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ '|' if not loop.first }}{{ part.text or part.name }}"
    "{% endfor %}{% endif %}{% for call in message.tool_calls or [] %}<call>{{ call.id }} "
    "{{ call.function.name }} {{ call.function.arguments | tojson }}</call>{% endfor %}<|end|>\n"
    "{% endfor %}" + _END
)
