"""Sources as people type them, and lists of servers as people save them."""

import json
import os

import pytest

from vllm_kvevents import Source, Subscriber
from vllm_kvevents._subscribe.addresses import identity
from vllm_kvevents._subscribe.lists import ListError, read_list
from vllm_kvevents._subscribe.source import as_sources

A, B = "http://a:8000", "http://b:8000"


@pytest.mark.parametrize(
    ("typed", "addresses"),
    [
        ("a:8000", [A]),
        ("HTTP://a:8000", [A]),
        (" \thttp://a:8000\u00a0\r\n", [A]),
        ("http:// a : 8000", [A]),
        ("http://a:8000/v1/completions", [A]),
        ("a:8000/V1/Chat/Completions/?stream=true", [A]),
        ("http://a:8000/metrics", [A]),
        ("http://a:8000/kv_event_sources", [A]),
        ("https://gateway/team/v1/models", ["https://gateway/team"]),
        ("http://gateway/@team", ["http://gateway/@team"]),
        ("http://metrics", ["http://metrics"]),
        ("[::1]:8000", ["http://[::1]:8000"]),
        ("a:8000,b:8000", [A, B]),
        (" a:8000 , http://b:8000, ", [A, B]),
        ("a:8000 b:8000", [A, B]),
        ("TCP://a:5557,DNS+HTTP://b:8000/metrics", ["tcp://a:5557", "dns+http://b:8000"]),
        ("FILE: /my, Servers.json,a:8000", ["file:/my, Servers.json", A]),
        ("IPC:///tmp/A,b", ["ipc:///tmp/A,b"]),
        # These always worked, and their streams keep their names.
        ("http://A:8000/", ["http://A:8000/"]),
        ("http://a:8000/v1", ["http://a:8000/v1"]),
    ],
)
def test_typed_sources(typed, addresses):
    assert [source.address for source in as_sources(typed)] == addresses


@pytest.mark.parametrize(
    "spellings",
    [
        "http://a:8000 http://A.:8000/ a:8000/v1/ http://u:p@a:8000/metrics",
        "http://a http://a:80/",
        "localhost:8000 127.0.0.1:8000",
        "[::1]:8000 [0:0::1]:8000",
        "tcp://LOCALHOST:5557 tcp://127.0.0.1:5557",
        "file:///tmp/x,file:/tmp/../tmp/x",
    ],
)
def test_spellings_of_one_source(spellings):
    sources = as_sources(spellings)
    assert len(sources) > 1
    assert len({identity(source.address) for source in sources}) == 1


def test_different_sources_stay_different():
    typed = "a:8000 a:8001 https://a:8000 a:8000/x a:8000/X tcp://a:8000 dns+http://a:8000"
    assert len({identity(source.address) for source in as_sources(typed)}) == 7


@pytest.mark.parametrize("password", ["s3cret", "s3,cret", "s3 cret", "s3/cr#et?", "s3@cret"])
@pytest.mark.parametrize("scheme", ["", "http://"])
def test_a_password_is_taken_out_of_the_address(scheme, password):
    sources = as_sources(f"b:8000,{scheme}me:{password}@a:8000,b:8000")
    assert [(each.address, each.login) for each in sources] == [
        (B, None),
        (A, f"me:{password}"),
        (B, None),
    ]
    assert "cret" not in repr(sources)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("htp://me:s3cret@a:8000", "is not an http"),
        ("me:s3cret@a", "is not an http"),
        ("http://me:s3cret@a:99999", "a port up to 65535"),
        ("http://me:s3cret", "a port up to 65535"),
        ("http://me:s3cret@", "names no host"),
        ("http://me:123/s3cret@a:8000", "%2F"),
        ("dns+http://me:s3cret@a", "HTTP port"),
        ("dns+https://me:s3cret@a:8000", "dns\\+http://NAME:PORT"),
        ("file:", "names no file"),
        (" , ", "one or more"),
    ],
)
def test_a_bad_source_is_refused_without_its_password(typed, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        Subscriber(typed)
    assert "s3cret" not in str(refusal.value)


def test_a_command_that_is_misused_does_not_repeat_a_password(cli, capsys):
    url = "http://me:s3cret@127.0.0.1:1"
    for words in (["report", url], ["tail", "s3cret@a"], ["relay", f"{url},{url}", "--publish=x"]):
        assert "s3cret" not in cli.error(*words)
    with pytest.raises(SystemExit):
        cli.run("tail", url, "--json", url)
    assert "unrecognized arguments: http://127.0.0.1:1" in capsys.readouterr().err


def test_the_servers_of_a_list_cannot_share_one_replay_endpoint():
    with pytest.raises(ValueError, match=r"tcp://\*:PORT"):
        Source("dns+http://a:8000", replay="tcp://a:5657")


def listed(tmp_path, content, known=(), **options):
    path = tmp_path / "servers"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_list(Source(f"file:{path}", **options), known)


FILE_SD = json.dumps([{"targets": ["a:8000"], "labels": {"x": "y"}}, {"targets": ["b:8000"]}])
LINES = "# the fleet\na:8000  # first\n\n  http://b:8000/metrics\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [FILE_SD, LINES, LINES.replace("\n", "\r\n"), "a:8000, b:8000"])
def test_files_as_people_save_them(tmp_path, text, encoding):
    assert [each.address for each in listed(tmp_path, text.encode(encoding))] == [A, B]


@pytest.mark.parametrize("text", ["[]", '[{"targets": null}]', "# none today\n"])
def test_a_file_can_list_no_server(tmp_path, text):
    assert listed(tmp_path, text) == []


def test_a_lists_options_reach_its_servers(tmp_path):
    groups = [{"targets": ["a:1"], "labels": {"__scheme__": "https"}}, {"targets": ["tcp://b:2"]}]
    assert listed(tmp_path, json.dumps(groups), replay="tcp://*:3", topic="kv") == [
        Source("https://a:1", replay="tcp://*:3", topic="kv"),
        Source("tcp://b:2", replay="tcp://b:3", topic="kv"),
    ]


@pytest.mark.parametrize("text", [FILE_SD, f"{A}\n{B}\n"])
def test_a_file_that_is_cut_inside_a_line_is_not_taken_for_a_list(tmp_path, text):
    for size in range(len(text)):
        if text[:size].rstrip("\n") not in (A, f"{A}\n{B}"):
            with pytest.raises(ListError):
                listed(tmp_path, text[:size], known={A, B})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a:8000\nb\n", "line 2: 'b' is not"),
        ("- targets:\n  - a:8000\n", "YAML"),
        ('{"targets": ["a:8000"]}', "not a list of"),
        ("file:other\n", "another file"),
        pytest.param("a:1\n" * 5000, "over 4,096 sources", id="many"),
        pytest.param("#" * (5 << 20), "over 4,194,304 bytes", id="large"),
    ],
)
def test_a_bad_file_is_named_for_what_it_is(tmp_path, text, cause):
    with pytest.raises(ListError, match=cause):
        listed(tmp_path, text)


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ListError, match="not a regular file"):
        read_list(Source(f"file:{tmp_path}/pipe"), ())
