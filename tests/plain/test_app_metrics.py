"""What `export` counts for each app. `tests/accounting` holds the estimate to an exact count."""

import gc
import tracemalloc

import pytest
from prometheus_client import generate_latest

from tests import internals
from tests.plain.agents import SYSTEM, words
from tests.plain.made_up import COMMAND, HOSTILE, A, B, record
from tests.plain.prompts import request, request_of_plugin_0_1
from tests.plain.scraping import app_figures, get, sums
from tests.plain.unlimited import UnlimitedCache
from tests.server.helpers import Process
from vllm_kvevents._analysis.app_counts import MAX_APPS
from vllm_kvevents.updates import Gap, Restarted, Synced

TEXT = SYSTEM[:639]  # with one token before it, it fills 40 blocks
ALL_OF_TEXT = pytest.approx(len(TEXT), abs=8)


def exporter_after(*updates):
    exporter = internals.exporter()
    for update in (Synced(A), Synced(B), *updates):
        exporter.apply(update)
    return exporter


def test_text_repeats_across_tags_and_servers_but_not_across_models_or_adapters():
    exporter = exporter_after(
        request("first", [1, *TEXT], model="m"),
        request("far", [2, *TEXT], model="m", tag="far", on=B),
        request("tuned", [3, *TEXT], model="m", tag="tuned", adapter="sql"),
        Restarted(B),
        request("other", [4, *TEXT], model="n", on=B),
    )
    expected = {("m", ""): 0, ("m", "far"): ALL_OF_TEXT, ("m", "tuned"): 0, ("n", ""): 0}
    assert app_figures(exporter, "repeated") == expected


def test_a_repeated_text_adds_nothing_to_the_texts_that_are_digested_with_it():
    updates = [request("first", [1, *TEXT], tag="first")]
    for number in range(30):
        updates.append(request(f"again{number}", [2 + number, *TEXT], tag="again"))
        updates.append(request(f"new{number}", words(number, tokens=16), tag="new"))
    repeated = app_figures(exporter_after(*updates), "repeated")
    assert repeated["", "again"] == pytest.approx(30 * len(TEXT), rel=0.02)
    assert repeated["", "first"] == repeated["", "new"] == 0


def test_a_long_reply_counts_as_earlier_text_but_is_never_repeated_itself():
    reply = words("reply", tokens=3000)
    cache = UnlimitedCache()
    cache.serve([1, 2, 3], reply, tag="first")
    cache.serve([4, 5, 6], reply, tag="same reply")
    cache.serve([7, *reply[:2975]], tag="quote")
    assert app_figures(exporter_after(*cache.updates), "repeated") == {
        ("", "first"): 0,
        ("", "same reply"): pytest.approx(0, abs=3),
        ("", "quote"): pytest.approx(2975, abs=8),
    }


@pytest.mark.parametrize("is_scraped_between", [False, True])
def test_a_prompt_does_not_repeat_itself(is_scraped_between):
    exporter = exporter_after(request("first", [1, *TEXT] * 2, tag="first"))
    if is_scraped_between:
        app_figures(exporter, "repeated")
    exporter.apply(request("second", [2, *TEXT], tag="second"))
    assert app_figures(exporter, "repeated") == {("", "first"): 0, ("", "second"): ALL_OF_TEXT}


def test_history_warms_the_measure_and_counters_outlive_their_server():
    exporter = exporter_after()
    exporter.apply(request("before", [1, *TEXT], tag="old"), counts=False)
    exporter.apply(request("now", [2, *TEXT], tag="chat"))
    exporter.apply(request("again", [2, *TEXT, 5], hit=640, tag="chat"))
    exporter.apply(Gap(A, 0, "", left=True))
    assert app_figures(exporter, "prompt") == {("", "chat"): 1281}
    assert app_figures(exporter, "hit") == {("", "chat"): 640}
    assert app_figures(exporter, "repeated") == {("", "chat"): ALL_OF_TEXT}


def test_a_call_with_a_decode_half_counts_once():
    exporter = exporter_after(
        request("call", [1, *TEXT]),
        request("call", [1, *TEXT], on=B, label="PROMOTED/LOADED", decodes=True),
    )
    figures = [app_figures(exporter, name)["", ""] for name in ("prompt", "hit", "repeated")]
    assert figures == [640, 0, 0]


def test_further_apps_share_one_series_and_a_tag_stays_text():
    tags = [HOSTILE, "\x1b", "\\x1b", *map(str, range(MAX_APPS + 7))]
    exporter = exporter_after(*(request(tag, TEXT[:32], tag=tag) for tag in tags))
    prompts = app_figures(exporter, "prompt")
    assert len(prompts) == MAX_APPS + 1
    assert prompts["(other)", "(other)"] == 10 * 32
    assert prompts["", repr(HOSTILE)[1:-1]] == 32
    assert generate_latest(exporter).decode().replace("\n", "").isprintable()


def test_an_older_plugin_has_hits_but_no_repeated_figure():
    exporter = exporter_after(*(request_of_plugin_0_1(f"r{n}", [n, *TEXT]) for n in range(2)))
    assert app_figures(exporter, "prompt") == {("", ""): 1280}
    assert app_figures(exporter, "repeated") == {}


@pytest.mark.parametrize("tokens", [True, False])
def test_a_recording_has_repeated_tokens_only_if_it_has_tokens(tmp_path, tokens):
    updates = [Synced(A), *(request(f"r{n}", [n, *TEXT], tag="chat") for n in range(2))]
    path = record(tmp_path / "r", updates, tokens=tokens)
    with Process([*COMMAND, "export", path, "--port", "0"]) as exporter:
        url = exporter.expect("serving").split()[-1]
        assert sums(url, "kvevents_app_prompt_tokens_total", "tag") == {"chat": 1280}
        assert ("\nkvevents_app_repeated_tokens_total{" in get(url)) == tokens


def test_no_token_outlives_its_request():
    exporter = exporter_after(request("first", [1, *TEXT]))
    tracemalloc.start()
    for number in range(20):
        cache = UnlimitedCache(block_size=1024)
        cache.serve(words(number, tokens=10_000), words("reply", number, tokens=500))
        for update in cache.updates:
            exporter.apply(update)
    del cache, update
    gc.collect()
    kept_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept_bytes < 200_000  # less than a byte for each token
