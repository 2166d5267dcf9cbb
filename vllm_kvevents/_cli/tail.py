"""Print events as they arrive, and say why if none do."""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import msgspec

from .._recording.records import PROMPT_FIELDS
from .._subscribe.subscriber import Subscriber
from .._text import describe, describe_notice, is_about_blocks, printable
from ..schema import BlockStored, Event, Origin
from ..updates import Batch, Gap, Snapshot, StreamId, Trouble, Update
from .notes import note
from .reading import add_window_arguments, recording_paths, replayed, window_of
from .sources import add_source_arguments, as_user_error, parse_sources

_QUIET_SECONDS = 8


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `tail`."""
    add_source_arguments(parser, files="recordings: files or folders")
    add_window_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON Lines, notices included")
    parser.add_argument(
        "--origin",
        action="append",
        type=str.upper,
        choices=[origin.value for origin in Origin],
        help="print only stores of this origin (repeatable)",
    )
    parser.add_argument(
        "--request", metavar="ID", help="print only the events of requests whose id contains this"
    )
    parser.add_argument(
        "--tokens", action="store_true", help="with --json, add token ids: they are users' prompts"
    )


def run(args: argparse.Namespace) -> int:
    """Print events on standard output and notices on standard error."""
    warned_streams: set[StreamId] = set()
    for update in _updates(args):
        if not isinstance(update, Batch):
            note(describe_notice(update))
            if isinstance(update, Gap) and update.left:
                warned_streams.discard(update.stream)
            if args.json:
                print(json.dumps(_notice_fields(update)), flush=True)
            continue
        if update.stream not in warned_streams and any(map(_lacks_origin, update.batch.events)):
            warned_streams.add(update.stream)
            note(
                f"{update.stream}: stores carry no origin. Unless it is a relay, "
                "the plugin is not loaded. "
                "Is it installed beside vLLM, and does VLLM_PLUGINS, if set, list `kvevents`?"
            )
        for event in update.batch.events:
            if not _passes_filters(event, args):
                continue
            if args.json:
                print(_json_line(update, event, args.tokens))
            elif is_about_blocks(event):
                print(_text_line(update, event))
        sys.stdout.flush()
    return 0


def _updates(args: argparse.Namespace) -> Iterator[Update]:
    """Yield the updates of a recording or of live sources, with a note if none comes soon."""
    paths = recording_paths(args)
    if paths:
        yield from replayed(paths, window_of(args), tokens=args.tokens)
        return
    with as_user_error():
        subscriber = Subscriber(parse_sources(args), tokens=args.tokens)
    with subscriber:
        deadline = time.monotonic() + _QUIET_SECONDS
        while True:
            update = subscriber.receive(deadline - time.monotonic())
            if update is None:
                note(
                    "connected, but no event yet: the engine is idle, or its prefix caching is off"
                )
                break
            yield update
            if isinstance(update, Batch) or (isinstance(update, Trouble) and not update.settled):
                break
        yield from subscriber


def _lacks_origin(event: Event) -> bool:
    # A connector's own stores never have an origin, so only GPU stores count.
    return isinstance(event, BlockStored) and event.origin is None and event.medium in (None, "GPU")


def _passes_filters(event: Event, args: argparse.Namespace) -> bool:
    if args.origin and getattr(event, "origin", None) not in args.origin:
        return False
    if not args.request:
        return True
    request_id = getattr(event, "request_id", None) or ""
    return args.request in request_id


def _text_line(update: Batch, event: Event) -> str:
    try:
        clock = datetime.fromtimestamp(update.batch.ts).time().isoformat("milliseconds")
    except (OverflowError, OSError, ValueError):
        clock = str(update.batch.ts)
    return f"{clock}  {printable(str(update.stream))}  {describe(event)}"


def _json_line(update: Batch, event: Event, tokens: bool) -> str:
    fields = {
        name: value
        for name, value in msgspec.structs.asdict(event).items()
        if value is not None and (tokens or name not in PROMPT_FIELDS)
    }
    head = {"type": event.__struct_config__.tag, **update.stream._asdict(), "seq": update.seq}
    # ASCII only, so that no control character reaches a terminal.
    return json.dumps({**head, "ts": update.batch.ts, **fields}, default=_as_json_value)


def _as_json_value(value: object) -> object:
    """A value that `json` cannot encode, in a form that it can."""
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    return value.hex() if isinstance(value, bytes) else str(value)


def _notice_fields(update: Update) -> dict[str, Any]:
    fields = msgspec.structs.asdict(update)
    if isinstance(update, Snapshot):
        del fields["batches"]
    stream = fields.pop("stream")._asdict() if "stream" in fields else {}
    return {"type": type(update).__name__, **stream, **fields}
