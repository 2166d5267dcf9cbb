"""Misses of hybrid and multimodal models, on the real scheduler. Each advice is tried there."""

import re

import pytest
from vllm.config import CacheConfig
from vllm.engine.arg_utils import get_kwargs
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from tests.accounting.corpus.score import ScriptedEngine
from tests.accounting.published import recording, text
from tests.harness.groups import full, mamba, sliding
from vllm_kvevents import analysis

DOCUMENT, REPLY = text(1, 1300), text(2, 600)
FORK = [(DOCUMENT + text(3, 300), [7]), (DOCUMENT + text(4, 300), [7])]
CHAT = [(DOCUMENT, REPLY), (DOCUMENT + REPLY + text(3, 30), [7])]


def serve(path, groups, turns, flags="", *, tokens=True, blocks=1000):
    """Returns the last request's hit and its divergence."""
    given = dict(each.split() for each in flags.split("--")[1:])
    parse = get_kwargs(CacheConfig)["prefix_cache_retention_interval"]["type"]
    retention = parse(given.pop("prefix-cache-retention-interval", "0"))
    budget = int(given.pop("max-num-batched-tokens", 4096))
    assert not given
    with ScriptedEngine(groups, blocks=blocks, retention=retention, budget=budget) as engine:
        for number, (prompt, reply) in enumerate(turns):
            engine.say(prompt, reply, f"r{number}")
            hits = engine.serve()
    ((name, hit),) = hits.items()
    recording(path, engine, tokens=tokens)
    return hit, analysis.explain(path, name).requests[0].divergence


def flags_of(fix):
    return " ".join(re.findall(r"--[a-z-]+ \w+", fix))


@pytest.mark.parametrize("tokens", [True, False])
@pytest.mark.parametrize(
    ("groups", "turns", "group", "short_by"),
    [
        (lambda: [sliding(16, 128), full(16)], CHAT, 0, 0),
        (lambda: [full(16), sliding(16, 128)], FORK, 1, 0),
        (lambda: [full(64), mamba(64)], FORK, 1, 256),
    ],
)
def test_the_advice_on_retention_works(tmp_path, groups, turns, group, short_by, tokens):
    hit, found = serve(tmp_path / "before", groups(), turns, tokens=tokens)
    assert (found.reason, found.group, found.request_id) == ("not_retained", group, "r0")
    (listed,) = analysis.report(tmp_path / "before").diagnosis.breaks
    assert (listed.group, listed.lost_tokens, listed.fix) == (group, found.lost_tokens, found.fix)

    better, rest = serve(tmp_path / "after", groups(), turns, flags_of(found.fix), tokens=tokens)
    assert better - hit == found.lost_tokens - short_by > 500
    assert (rest.lost_tokens if rest else 0) == short_by


def test_a_mamba_state_is_kept_at_the_end_of_a_prompt_of_its_own(tmp_path):
    hit, found = serve(tmp_path / "r", [full(64), mamba(64)], [(DOCUMENT, [7]), *FORK])
    assert (hit, found) == (1280, None)


def test_a_window_that_was_evicted_needs_room_and_no_flag(tmp_path):
    turns = [FORK[0], (text(5, 1000), [7]), FORK[1]]
    flags = "--prefix-cache-retention-interval None --max-num-batched-tokens 256"
    groups = [full(16), sliding(16, 128)]
    _, found = serve(tmp_path / "r", groups, turns, flags, blocks=220)
    assert (found.reason, flags_of(found.fix)) == ("not_retained", "")
    assert "more memory" in found.fix


def test_a_changed_reply_gains_nothing_while_the_window_forgets_replies(tmp_path):
    turns = [CHAT[0], (DOCUMENT + REPLY[1:] + text(3, 30), [7])]
    _, found = serve(tmp_path / "r", [sliding(16, 128), full(16)], turns)
    (further,) = found.further
    assert (found.kind, further.kind) == ("changed_reply", "not_retained")
    assert further.lost_tokens >= found.lost_tokens - 16 > 500


@pytest.mark.parametrize("sizes", [[600] * 4, [700, 650, 600, 550]])
@pytest.mark.parametrize("text_after", [10, 500])
def test_a_new_image_loses_only_the_text_after_it(tmp_path, sizes, text_after):
    def computed(*, image_first):
        tokens = 0
        with ScriptedEngine([full(16)], blocks=1000) as engine:
            for number, size in enumerate(sizes):
                shared, image = text(1, 70 + text_after), [99] * size
                start = 70 if image_first else len(shared)
                prompt = [*shared[:start], *image, *shared[start:], 5]
                place = PlaceholderRange(start, size)
                features = [MultiModalFeatureSpec(None, "image", f"page{number}", place)]
                engine.say(prompt, [7], f"r{number}", mm_features=features)
                tokens += len(prompt) - engine.serve()[f"r{number}"]
        return tokens, engine

    tokens, engine = computed(image_first=True)
    gain = tokens - computed(image_first=False)[0]
    found = analysis.report(recording(tmp_path / "r", engine, tokens=True)).diagnosis.breaks
    assert [each.reason for each in found] == ["media"] * (text_after > 16)
    assert sum(each.lost_tokens for each in found) == pytest.approx(gain, abs=3 * 16)
