"""One loader serves every command, for tokenizing and for detokenizing."""

import json

import pytest
from tokenizers.pre_tokenizers import ByteLevel

from tests.plain.chats import RULES, TEMPLATES, model_with, say
from vllm_kvevents import analysis
from vllm_kvevents._errors import UserError
from vllm_kvevents._requests.logs import tokenizers

CLOCKS = [{"prompt": f"It is 10:{minute:02} , sir. {RULES}"} for minute in range(12)]


@pytest.fixture
def folder(tmp_path):
    return model_with(TEMPLATES["text"], tmp_path / "model")


def configure(folder, **settings):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def vocabulary_and_merges(folder):
    vocabulary = {each: number for number, each in enumerate(sorted(ByteLevel.alphabet()))}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    (folder / "tokenizer.json").unlink()
    configure(folder, tokenizer_class="GPT2Tokenizer")
    return folder


def only_tokenizer_json(folder):
    (folder / "config.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    return folder


def code_of_its_own(folder):
    (folder / "own.py").write_text("raise SystemExit('the code of the model was run')")
    (folder / "config.json").unlink()
    configure(folder, tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    return folder


def broken_config(folder):
    (folder / "tokenizer_config.json").write_text("{")
    return folder


@pytest.mark.parametrize(
    "layout",
    [
        vocabulary_and_merges,
        only_tokenizer_json,
        code_of_its_own,
        broken_config,
        lambda folder: folder / "tokenizer.json",
        lambda folder: folder / "tokenizer_config.json",
        lambda folder: (folder / "tokenizer.json").rename(folder / "renamed.json"),
    ],
)
def test_every_command_takes_the_same_tokenizers(save, folder, layout):
    tokenizer = layout(folder)
    path = save(CLOCKS)
    tokens = sum(len(row["prompt"]) for row in CLOCKS)
    assert analysis.plan(path, tokenizer=tokenizer).prompt_tokens == tokens
    assert analysis.check(path, tokenizer=tokenizer).prompt_tokens == tokens
    (request,) = analysis.explain(path, 1, tokenizer=tokenizer).requests
    diff = request.divergence.diff
    assert (diff.before, diff.this, diff.after[:7]) == ("It is 10:0", "1", " , sir.")


def test_a_model_with_code_of_its_own_keeps_its_chat_template(save, folder):
    path = save([{"messages": [say("user", "Hi")]}])
    (request,) = analysis.requests(path, tokenizer=code_of_its_own(folder))
    assert request.prompt_tokens == len("<user>\nHi$\n<assistant>\n")


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "gpt2"])
def test_a_folder_with_no_vocabulary_is_refused(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(UserError, match="cannot load a tokenizer"):
        tokenizers.open_tokenizer(str(tmp_path))


def test_a_tokenizer_is_loaded_once_until_its_files_change(save, folder, monkeypatch):
    loaded = []
    load = tokenizers._load
    monkeypatch.setattr(tokenizers, "_load", lambda name: loaded.append(name) or load(name))
    analysis.check(save(CLOCKS), baseline=save(CLOCKS, "before"), max_drop=1, tokenizer=folder)
    assert len(loaded) == 1
    configure(folder, chat_template="four")
    (request,) = analysis.requests(save([{"messages": [say("user", "Hi")]}]), tokenizer=folder)
    assert request.prompt_tokens == 4
