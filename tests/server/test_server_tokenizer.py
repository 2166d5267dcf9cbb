"""`--tokenizer URL` against vLLM's render server, which needs no engine and runs on every release.

That server has both /tokenize and the chat route's own rendering, which is the truth here.
"""

import json
import socket
import sys

import pytest
import vllm

from tests.plain.chats import REQUESTS, TEMPLATES, TOOLS, model_with
from tests.server.helpers import Process, eventually
from vllm_kvevents._errors import UserError
from vllm_kvevents._requests.logs import server_tokenizer
from vllm_kvevents._requests.logs.log import Log
from vllm_kvevents._requests.token_text import as_token_ids
from vllm_kvevents._sandbox import launch
from vllm_kvevents._subscribe.http_client import fetch

CHOICES = {
    "tool_choice": {"tools": TOOLS, "tool_choice": "required"},
    "parallel_tool_calls": {"tools": TOOLS, "parallel_tool_calls": False},
    "response_format": {"response_format": {"type": "json_object"}},
}


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    model = model_with(TEMPLATES["parts"], tmp_path_factory.mktemp("model"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [sys.executable, "-m", "vllm.entrypoints.cli.main", "launch", "render", model]
    words += ["--host", "127.0.0.1", "--port", str(port), "--max-model-len", "4096"]
    words += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    words += ["--trust-request-chat-template", "--exclude-tools-when-tool-choice-none"]
    variables = launch.environment("full")
    if vllm.__version_tuple__ < (0, 35):  # too old for the sandbox's platform
        variables |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_PLUGINS": ""}
    with Process(words, env=variables) as server:
        server.expect("Application startup complete")
        eventually(lambda: is_listening(port), True)
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def without_render_route(monkeypatch):
    """As with `vllm serve`, unless it has --enable-scale-out."""
    monkeypatch.setattr(server_tokenizer, "_RENDER_ROUTE", "/absent")


def real_prompt(url, body):
    body = {key: value for key, value in body.items() if value != []}  # 0.32 refuses empty tools
    reply = fetch(f"{url}/v1/chat/completions/render", None, 60, 1 << 20, json.dumps(body).encode())
    return json.loads(reply.body)["token_ids"]


@pytest.fixture
def our_prompt(url, tmp_path):
    def render(body):
        (tmp_path / "log").write_text(json.dumps(body))
        (request,) = Log([tmp_path / "log"], url, 16)
        return as_token_ids(request.text)

    return render


@pytest.mark.usefixtures("without_render_route")
@pytest.mark.parametrize("name", [*REQUESTS, *CHOICES])
def test_tokenize_alone_gives_the_real_prompt(url, our_prompt, name):
    body = REQUESTS.get(name) or REQUESTS["plain"] | CHOICES[name]
    assert our_prompt(body) == real_prompt(url, body)


@pytest.mark.usefixtures("without_render_route")
@pytest.mark.parametrize("field", CHOICES)
def test_a_field_that_tokenize_drops_and_the_model_reads_is_an_error(url, our_prompt, field):
    template = f"{{{{ {field} }}}}{TEMPLATES['text']}"
    body = {**REQUESTS["plain"], **CHOICES[field], "chat_template": template}
    if field == "response_format" and vllm.__version_tuple__ >= (0, 34):
        assert our_prompt(body) == real_prompt(url, body)
    else:
        with pytest.raises(UserError, match=f"cannot be had.*ignores {field}"):
            our_prompt(body)


def test_the_render_route_gives_what_tokenize_cannot(url, our_prompt):
    body = {**REQUESTS["plain"], "tools": TOOLS, "tool_choice": "none"}
    assert our_prompt(body) == real_prompt(url, body) == real_prompt(url, REQUESTS["plain"])


@pytest.mark.usefixtures("without_render_route")
def test_gpt_oss_is_an_error_where_tokenize_lacks_its_format(url, our_prompt, monkeypatch):
    monkeypatch.setattr(server_tokenizer, "_HARMONY_TOKENS", ("<|end|>",))  # this model's own
    if vllm.__version_tuple__ >= (0, 33):
        assert our_prompt(REQUESTS["plain"]) == real_prompt(url, REQUESTS["plain"])
    else:
        with pytest.raises(UserError, match=r"cannot be had.*gpt-oss"):
            our_prompt(REQUESTS["plain"])
