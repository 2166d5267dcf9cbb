"""`sandbox MODEL` serves chats, and `report --model` on their log agrees with its /metrics."""

import json
import os
import random
import shlex
import shutil
import sys

from tests.harness.architectures import model_folder
from vllm_kvevents import analysis
from vllm_kvevents._sandbox.launch import MODEL_DIR
from vllm_kvevents._sandbox.server import VllmServer

# The pool is too small for all chats, so that part of each hit comes from vLLM's CPU tier.
FLAGS = shlex.split("--num-gpu-blocks-override 40 --max-model-len 8192 --kv-offloading-size 1")


def logged_chats(server, model):
    """Six chats take turns. Yields each call with its reply."""
    pick = random.Random(1)

    def words(count):
        return " ".join(pick.choices(["fuse", "panel", "left", "manual", "page"], k=count))

    system = {"role": "system", "content": words(200)}
    histories = [[system] for _ in range(6)]
    for history in histories * 3:
        history.append({"role": "user", "content": words(pick.randint(100, 250))})
        body = {"model": str(model), "messages": list(history), "max_tokens": 300}
        reply = server.post("/v1/chat/completions", body)
        history.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
        yield {"request": body, "response": reply}


def test_a_log_on_a_model_hits_what_that_models_server_did(tmp_path):
    model = model_folder("qwen3.5", tmp_path)
    for file in MODEL_DIR.glob("tokenizer*"):
        shutil.copy(file, model)
    command = [sys.executable, "-m", "vllm_kvevents", "sandbox", model, "--gpu", "h200", *FLAGS]
    with VllmServer(command, os.environ) as server:
        rows = list(logged_chats(server.wait_until_ready(), model))
        prompt_tokens = server.counter("vllm:prefix_cache_queries")
        reused_tokens = server.counter("vllm:prefix_cache_hits")
        loaded_tokens = server.counter("vllm:external_prefix_cache_hits")
        assert "on 1 x H200, the KV cache has 40 blocks" in server.log()
    assert reused_tokens and loaded_tokens
    assert reused_tokens % 832 == loaded_tokens % 832 == 0

    too_long = {"request": {"messages": [{"role": "user", "content": "?" * 9000}]}}
    log = tmp_path / "log"
    log.write_text("\n".join(map(json.dumps, [*rows, too_long])))
    summary = analysis.report(log, model=model, gpu="H200", serve_flags=shlex.join(FLAGS))
    assert summary.prompts.hit_rate_terms() == (reused_tokens + loaded_tokens, prompt_tokens)
    assert summary.origins["loaded"].tokens == loaded_tokens
    assert any("1 of 19 prompts are left out" in reason for reason in summary.incomplete)
    assert not summary.unlimited_cache
