"""The relay's main loop. It follows one source, and keeps a feed for each data-parallel rank."""

import time
from collections.abc import Callable

from .._errors import UserError
from .._fast_decoders import decode_with_raw_tokens
from .._subscribe.receiver import Receiver
from .._subscribe.source import Source
from .._text import describe_notice
from ..updates import Batch, StreamId, Trouble, Update
from .feed import Feed, Outputs

_TICK_SECONDS = 0.05
_TIMEOUT_SECONDS = 5.0


def relay(
    source: Source, outputs: Outputs, log: Callable[[str], None], stopping: Callable[[], bool]
) -> None:
    """Republish `source` on `outputs` until `stopping` returns true."""
    feeds = _Feeds(outputs, log)
    try:
        with Receiver([source], decode_with_raw_tokens, _TIMEOUT_SECONDS) as receiver:
            tick_at = 0.0
            while not stopping():
                receiver.turn(_TICK_SECONDS)
                receiver.check_lag()
                feeds.take(receiver.inbox.take_all())
                receiver.check_lag()
                now = time.monotonic()
                if now >= tick_at:
                    tick_at = now + _TICK_SECONDS
                    feeds.tick(receiver.gone_streams(now))
    except OSError as error:
        raise UserError(str(error)) from None
    finally:
        feeds.close()


class _Feeds:
    """A feed for each rank, opened at the rank's first update."""

    def __init__(self, outputs: Outputs, log: Callable[[str], None]) -> None:
        self._outputs = outputs
        self._log = log
        self._by_rank: dict[int, Feed] = {}

    def take(self, updates: list[Update]) -> None:
        batches: list[Batch] = []  # consecutive batches of one stream
        for update in updates:
            if batches and not (isinstance(update, Batch) and update.stream == batches[0].stream):
                self._feed_for(batches[0].stream).forward(batches)
                batches = []
            if isinstance(update, Batch):
                batches.append(update)
                continue
            self._log(describe_notice(update))
            if not isinstance(update, Trouble):
                self._feed_for(update.stream).notify(update)
        if batches:
            self._feed_for(batches[0].stream).forward(batches)

    def tick(self, gone: set[StreamId]) -> None:
        for feed in self._by_rank.values():
            if feed.stream in gone:
                feed.withdraw()
            feed.tick()

    def close(self) -> None:
        for feed in self._by_rank.values():
            feed.close()

    def _feed_for(self, stream: StreamId) -> Feed:
        feed = self._by_rank.get(stream.rank)
        if feed is not None and feed.stream == stream:
            return feed
        if feed is not None:
            if feed.synced:
                raise UserError(
                    f"{feed.stream} and {stream} are two engines: pick one with --topic"
                )
            feed.withdraw()  # the engine came back with another topic
            self._by_rank.pop(stream.rank).close()
        self._by_rank[stream.rank] = Feed(stream, self._outputs, self._log)
        return self._by_rank[stream.rank]
