"""Gains on servers that were warm when the input began. The truth is a change made long before."""

import functools
import re

import pytest

from tests import internals
from tests.plain.lru_fleet import Fleet, Traffic, chats
from tests.plain.made_up import record
from vllm_kvevents import analysis

JOIN = 200
BLOCKS = 800  # these fill in about 20 s
CLOCK = Traffic(has_clock=lambda time: True)


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    @functools.cache
    def recording(traffic, seconds, since=JOIN, servers=2, blocks=BLOCKS):
        updates = Fleet(servers, blocks).updates(chats(traffic, since + seconds), since)
        return record(tmp_path_factory.mktemp("warm") / "recording", updates, tokens=True)

    return recording


@functools.cache
def true_gains(traffic, seconds, since=JOIN, servers=2, blocks=BLOCKS):
    """In points, by a word of each action."""

    def rate(traffic=traffic, blocks=blocks, by_session=False):
        fleet = Fleet(servers, blocks, by_session=by_session)
        return fleet.hit_rate(since, chats(traffic, since + seconds))

    fixed = traffic._replace(has_clock=lambda time: False)
    today = rate()
    rates = {
        "memory": rate(blocks=2 * blocks),
        "tier": rate(blocks=4 * blocks),
        "Route": rate(by_session=True),
        "Fix": rate(fixed),
        "together": rate(fixed, by_session=True),
    }
    return {word: after - today for word, after in rates.items()}


def gain(check, word):
    """The points of the action that has the word, and whether those are only a lower bound."""
    (action,) = [one for one in (*check.actions, check.together) if one and word in one.what]
    return 100 * action.saved_tokens / check.prompt_tokens, action.at_least


def test_settled_gains_are_those_of_a_change_made_long_before(watched):
    check = analysis.check(watched(CLOCK, 700))
    truth = true_gains(CLOCK, 700)
    assert (check.settled, check.watch_seconds, check.healthy) == (True, None, False)
    for word, points in {"memory": 1, "Fix": 2, "Route": 3, "together": 3}.items():
        assert gain(check, word) == (pytest.approx(truth[word], abs=points), False)
    assert truth["together"] > truth["Route"] + 3 > 6


def test_a_short_watch_gives_lower_bounds_and_says_how_long_to_watch(cli, watched):
    path = watched(CLOCK, 12)
    check = analysis.check(path)
    truth = true_gains(CLOCK, 12)
    points, at_least = gain(check, "Fix")
    assert at_least and points < truth["Fix"]
    assert not check.settled
    assert 100 < check.watch_seconds < 700
    text = cli.text("check", path)
    assert "Hit rate at least" in text
    assert "pauses of up to 1" in text


def test_a_larger_cache_gains_at_least_what_a_smaller_one_has_settled_at(watched):
    check = analysis.check(watched(CLOCK, 90))
    tier, at_least = gain(check, "tier")
    assert at_least
    assert gain(check, "memory")[0] - 1 < tier < true_gains(CLOCK, 90)["tier"]


def test_users_who_pause_for_longer_than_the_watch_are_not_called_healthy(watched):
    traffic = Traffic(requests_per_second=2, median_pause=400)
    options = dict(since=900, servers=1, blocks=4000)
    assert true_gains(traffic, 30, **options)["tier"] > 15
    check = analysis.check(watched(traffic, 30, **options))
    assert (check.actions, check.healthy, check.settled) == ([], False, False)
    assert "healthy" not in check.verdict
    assert "pauses of up to 2" in check.verdict


def test_an_input_that_starts_with_its_engines_needs_no_wait(watched):
    check = analysis.check(watched(CLOCK, 120, since=0))
    truth = true_gains(CLOCK, 120, since=0)
    assert check.settled
    assert gain(check, "memory") == (pytest.approx(truth["memory"], abs=0.2), False)


def test_a_warm_server_that_was_never_full_has_nothing_to_gain_from_memory(watched):
    check = analysis.check(watched(Traffic(), 30, servers=1, blocks=10**6))
    assert (check.healthy, check.settled) == (True, True)


def test_a_plan_and_its_curve_follow_the_same_rule(cli, watched):
    path = watched(Traffic(), 700)
    plan = analysis.plan(path, blocks=[2 * BLOCKS, 100 * BLOCKS])
    twice, huge = plan.scenarios
    points = 100 * (twice.hit_rate - plan.today.hit_rate)
    assert points == pytest.approx(true_gains(Traffic(), 700)["memory"], abs=1)
    assert (twice.at_least, huge.at_least) == (False, True)
    assert huge.watch_seconds > 700

    curve = analysis.plan(path).curves[0]
    near = min(curve.points, key=lambda point: abs(point.blocks - 2 * BLOCKS))
    assert analysis.plan(path, blocks=near.blocks).scenarios[0].hit_tokens == near.hit_tokens
    assert (near.at_least, curve.points[-1].at_least, curve.knee) == (False, True, None)
    assert "Ceiling: at least" in cli.text("plan", path)


def test_a_long_recording_is_judged_by_its_latest_requests(monkeypatch, watched):
    internals.set_limit(monkeypatch, "requests of a window", 2500)
    check = analysis.check(watched(CLOCK, 700))
    assert check.requests > 3000
    assert check.sample == 1
    assert any("the latest 2,500 of" in note for note in check.notes)
    truth = true_gains(CLOCK, 700)
    for word, points in {"Fix": 2, "Route": 3}.items():
        assert gain(check, word) == (pytest.approx(truth[word], abs=points), False)


@pytest.mark.parametrize("period", [(0, 150), (500, 600)], ids=["early", "late"])
def test_a_fault_counts_for_the_time_that_it_lasted(monkeypatch, watched, period):
    traffic = Traffic(has_clock=lambda time: period[0] <= time < period[1], system=(60, 70))
    options = dict(since=0, servers=1, blocks=1500)
    internals.set_limit(monkeypatch, "requests of a window", 1500)
    check = analysis.check(watched(traffic, 600, **options))
    truth = true_gains(traffic, 600, **options)["Fix"]
    assert truth > 1
    assert gain(check, "Fix")[0] == pytest.approx(truth, abs=0.6)


def test_an_unsettled_gain_is_not_scaled_to_the_time_before_its_fault(watched):
    traffic = Traffic(mean_turns=1, document=(1, 2), has_clock=lambda time: time >= 160)
    options = dict(since=120, servers=1, blocks=1_000_000)
    check = analysis.check(watched(traffic, 220, **options))
    truth = true_gains(traffic, 220, **options)["Fix"]
    points, at_least = gain(check, "Fix")
    assert at_least
    assert 0.7 * truth < points < 1.15 * truth


def test_a_fleet_that_is_too_large_for_the_window_is_sampled(monkeypatch, watched):
    traffic = CLOCK._replace(requests_per_second=60)
    options = dict(since=120, servers=6, blocks=3200)
    path = watched(traffic, 240, **options)
    internals.set_limit(monkeypatch, "requests of a window", 5000)
    check = analysis.check(path)
    assert check.sample == 2
    assert check.requests > 12_000
    truth = true_gains(traffic, 240, **options)
    for word, points in {"memory": 1, "Fix": 2, "Route": 3}.items():
        action = next((action for action in check.actions if word in action.what), None)
        assert action, (word, check.actions, check.notes)
        error = 100 * action.error_tokens / check.prompt_tokens
        assert 0.1 < error < 3
        assert gain(check, word)[0] == pytest.approx(truth[word], abs=points + error)


def test_progress_never_goes_back(watched):
    shown = []
    analysis.check(watched(CLOCK, 90), progress=shown.append)
    assert shown == sorted(shown)
    assert len({round(fraction, 1) for fraction in shown}) > 8
    assert shown[-1] == 1


def test_a_fix_is_made_in_the_history_before_the_part_that_counts_too(watched):
    traffic, fleet = CLOCK._replace(system=(100, 120)), dict(servers=1, blocks=2500)
    check = analysis.check(watched(traffic, 130, since=0, **fleet), since="100")
    truth = true_gains(traffic, 30, since=100, **fleet)["Fix"]
    assert gain(check, "Fix") == (pytest.approx(truth, abs=0.5), False)


def test_a_limit_on_sessions_does_not_shorten_their_pauses(watched):
    """Users with the same pauses lose their blocks almost as often, until far fewer are served."""
    check = analysis.check(watched(Traffic(), 300, since=0, servers=1, blocks=2500))
    (action,) = (one for one in check.actions if one.kind == "order")
    limit, today = (int(re.search(r"\d+", text)[0]) for text in (action.what, action.how))
    assert limit < 0.8 * today
