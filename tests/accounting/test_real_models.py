"""vLLM builds each architecture's KV cache from a config.json, with no GPU."""

from functools import partial

import pytest

from tests.harness.architectures import ARCHITECTURES, model_folder
from tests.harness.real_engines import description, run_each

FULL, WINDOW, MAMBA = "FullAttentionManager", "SlidingWindowManager", "MambaManager"
# The groups and the unit of a hit that vLLM gives the published models.
LAYOUTS = {
    "dense": ([(FULL, 64)], 64),
    "gpt-oss": ([(WINDOW, 64), (FULL, 64)], 64),
    "gemma4": ([(WINDOW, 64)] * 5 + [(FULL, 128)], 128),
    "qwen3.5": ([(MAMBA, 832)] * 3 + [(FULL, 832)], 832),
    "nemotron": ([(MAMBA, 2112)] * 4 + [(FULL, 2112)], 2112),
    "deepseek-v3.2": ([(FULL, 64)], 64),
    "deepseek-v4": ([(WINDOW, 64), (WINDOW, 64), (FULL, 256), (WINDOW, 4), (WINDOW, 8)], 256),
}
OWN_CODE = dict(model_type="mine", auto_map={"AutoConfig": "mine.Config"})
# Changes of the dense config, flags, and what the message must say.
UNBUILDABLE = {
    "unknown": (dict(architectures=["Novel"], model_type="novel"), [], "model type `novel`"),
    "own code": (OWN_CODE, [], "runs only with vLLM's flag --trust-remote-code"),
    "too large": (dict(intermediate_size=1 << 23), [], "the weights take 97 GiB on each GPU"),
    "bad flag": ({}, ["--blok-size", "16"], "unrecognized arguments: --blok-size"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def built(folder):
    calls = {
        name: partial(description, model_folder(name, folder), *architecture.flags)
        for name, architecture in ARCHITECTURES.items()
    }
    for name, (changes, flags, _) in UNBUILDABLE.items():
        (folder / name).mkdir()
        model = model_folder("dense", folder / name, **changes)
        (model / "mine.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
        calls[name] = partial(description, model, *flags)
    return dict(zip(calls, run_each(calls.values()), strict=True))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_gets_the_layout_of_its_published_model(built, name):
    groups = [(manager.name, manager.block_size) for manager in built[name].managers]
    assert (groups, built[name].layout.hit_unit) == LAYOUTS[name]


def test_the_pool_is_the_gpus_memory_less_the_weights_and_the_reserve(built):
    engine = built["dense"]
    assert engine.block_bytes == 2 * 64 * (2 * 8 * 128 * 2)  # layers, tokens, keys and values
    weights = 2 * (2 * 262_144 * 1024 + 2 * 7 * 1024 * 1024)
    pool = (79.2 - 5) * 2**30 - weights
    assert engine.blocks == pytest.approx(pool / engine.block_bytes, abs=1)


def test_the_ranks_of_an_mla_model_share_one_copy_in_a_cpu_tier(built):
    engine = built["deepseek-v3.2"]
    assert engine.settings["world_size"] == 8
    assert engine.block_bytes <= engine.tier_block_bytes < 2 * engine.block_bytes


@pytest.mark.parametrize("name", UNBUILDABLE)
def test_a_model_that_cannot_be_built_gets_a_line_that_says_why(built, folder, name):
    message = str(built[name])
    assert message.startswith(f"cannot build {folder / name / 'dense'} for the H100: ")
    assert UNBUILDABLE[name][2] in message
    assert "\n" not in message
    assert not (folder / "ran").exists()
