"""`--model` and its pointer, as far as they need no vLLM. See tests/server/test_real_model.py."""

import json
from importlib import metadata

import pytest

from tests.plain.chats import RULES, TEMPLATES, model_with
from tests.plain.traces import MOONCAKE
from vllm_kvevents._requests.logs.tokenizers import open_tokenizer
from vllm_kvevents._sandbox.launch import MODEL_DIR

TEXT_LOG = [{"prompt": f"{RULES} {number}"} for number in range(4)]
IDS_LOG = [{"prompt_token_ids": list(range(100))}] * 2


@pytest.fixture
def installed(monkeypatch):
    """Sets the version that the installed vLLM seems to have. None is no vLLM."""

    def install(release):
        def version(name):
            if release is None:
                raise metadata.PackageNotFoundError(name)
            return release

        monkeypatch.setattr(metadata, "version", version)

    return install


@pytest.fixture
def config_only(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text("{}")
    return tmp_path / "model"


@pytest.mark.parametrize("command", ["check", "report", "plan"])
@pytest.mark.parametrize(
    ("release", "words"),
    [(None, "runs vLLM, which is not installed"), ("0.32.0", "needs vLLM 0.36 or later")],
)
def test_a_model_needs_vllm(cli, save, installed, config_only, command, release, words):
    installed(release)
    assert words in cli.error(command, save(IDS_LOG), "--model", config_only)
    assert words in cli.error("sandbox", config_only)


@pytest.mark.parametrize(
    ("rows", "flags", "words"),
    [
        (MOONCAKE, [], "is a trace"),
        (TEXT_LOG, [], "has no tokenizer. Give --tokenizer"),
        (IDS_LOG, ["--block-size", 16], "Give it in --serve-flags"),
        (IDS_LOG, ["--layout", "mamba"], "--model gives the layout"),
        (IDS_LOG, ["--serve-flags='-tp"], "--serve-flags: No closing quotation"),
        (IDS_LOG, ["--model", "./absent"], "./absent is no folder with a config.json"),
        (TEXT_LOG, ["--model", MODEL_DIR, "--serve-flags=--chat_template x"], "its URL"),
    ],
)
def test_what_does_not_go_with_a_model(cli, save, installed, config_only, rows, flags, words):
    installed("0.36.0")
    assert words in cli.error("plan", save(rows), "--model", config_only, *flags)


def test_a_gpu_needs_a_model(cli, save):
    assert "need --model" in cli.error("check", save(IDS_LOG), "--gpu", "B200")
    assert "needs a MODEL" in cli.error("sandbox", "--gpu", "B200", "--block-size", 16)


@pytest.mark.parametrize(
    ("config", "is_hybrid"),
    [
        ({"layer_types": ["sliding_attention", "full_attention"]}, True),
        ({"text_config": {"layer_types": ["linear_attention", "full_attention"]}}, True),
        ({"hybrid_override_pattern": "M*", "sliding_window": None}, True),
        ({"text_config": {"attention_chunk_size": 8192}}, True),
        ({"sliding_window": 128, "compress_ratios": [4, 128]}, True),
        ({"sliding_window": 4096, "use_sliding_window": False}, False),
        ({"sliding_window": 262_144, "max_position_embeddings": 131_072}, False),
        ({"layer_types": ["full_attention"], "sliding_window": 4096}, False),
        (None, False),
    ],
)
def test_a_hybrids_tokenizer_gives_a_bound_and_a_pointer(cli, save, tmp_path, config, is_hybrid):
    model = model_with(TEMPLATES["text"], tmp_path / "model")
    (model / "config.json").unlink()
    if config:
        (model / "config.json").write_text(json.dumps(config))
    options = (save(TEXT_LOG), "--tokenizer", model)
    assert cli.json("check", *options)["at_most"] == is_hybrid
    for command in ("check", "report"):
        assert (": at most 71." in cli.text(command, *options)) == is_hybrid
    for command in ("check", "report", "plan"):
        assert ("give --model" in " ".join(cli.text(command, *options).split())) == is_hybrid


def test_random_prompts_stay_different_on_the_sandboxs_tokenizer():
    """`vllm bench serve` decodes runs of ids, which start anywhere, and sends that text."""
    tokenizer = open_tokenizer(str(MODEL_DIR))
    for start in range(300, 32_000, 331):
        ids = list(range(start, start + 64))
        text = tokenizer.detokenize(ids)
        assert tokenizer.tokenize({"prompt": text, "add_special_tokens": False}) == ids
