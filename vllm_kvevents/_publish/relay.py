"""Follows one source and keeps a feed for each of its ranks."""

import time
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import cast

from .._errors import UserError
from .._subscribe.source import Source
from .._subscribe.subscriber import Subscriber
from .._text import describe_notice
from ..schema import _decode_with_raw_tokens
from ..updates import Batch, Notice, Snapshot, StreamId, Trouble, Update
from .feed import Feed, Outputs

_TICK_SECONDS = 0.05


def _stream_of_batch(update: Update) -> StreamId | None:
    return update.stream if isinstance(update, Batch) else None


def relay(
    source: Source, outputs: Outputs, log: Callable[[str], None], stopping: Callable[[], bool]
) -> None:
    feeds: dict[int, Feed] = {}

    def feed_for(stream: StreamId) -> Feed:
        feed = feeds.get(stream.rank)
        if feed is not None and feed.stream != stream:
            if feed.synced:
                raise UserError(
                    f"{feed.stream} and {stream} are two engines: pick one with --topic"
                )
            feeds.pop(stream.rank).close()  # the engine came back with another topic
        if stream.rank not in feeds:
            feeds[stream.rank] = Feed(stream, outputs, log)
        return feeds[stream.rank]

    try:
        with Subscriber(source) as subscriber:
            subscriber._shared.decode = _decode_with_raw_tokens
            tick_at = 0.0
            while not stopping():
                updates = subscriber._receive_all(_TICK_SECONDS)
                for stream, run in groupby(updates, _stream_of_batch):
                    if stream is not None:
                        feed_for(stream).forward(cast("list[Batch]", list(run)))
                        continue
                    for notice in cast("Iterable[Notice | Snapshot]", run):
                        log(describe_notice(notice))
                        if not isinstance(notice, Trouble):
                            feed_for(notice.stream).notify(notice)
                if (now := time.monotonic()) >= tick_at:
                    tick_at = now + _TICK_SECONDS
                    for feed in feeds.values():
                        feed.tick()
    except OSError as error:
        raise UserError(str(error)) from None
    finally:
        for feed in feeds.values():
            feed.close()
