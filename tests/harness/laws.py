"""A labelled and a stock scheduler on the same inputs, with every law checked at every step."""

from collections import Counter

import msgspec
import pytest
from vllm.distributed import kv_events
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

from vllm_kvevents.schema import AllBlocksCleared, BlockRemoved, BlockStored

from .events import label
from .oracle import Oracle
from .spans import span

_FIELDS = BlockStored.__struct_fields__
ADDED_FIELDS = list(_FIELDS[_FIELDS.index("origin") :])
_vllm_decoder = msgspec.msgpack.Decoder(kv_events.KVEventBatch)


class PoolOverdrawnError(Exception):
    """vLLM took more blocks than it had, in the labelled and the stock scheduler alike."""


class Twins:
    def __init__(self, ours, stock, *, report_all):
        self.ours, self.stock = ours, stock
        self.engines = (ours, stock)
        self.seen = Counter()
        self.requests = {}
        self._oracle = Oracle(stock)
        self._report_all = report_all
        self._copies = Counter()
        self._resident_before = set()
        self._from_connector = [_tap_connector(engine) for engine in self.engines]
        self._plain = len(ours.groups) == 1 and type(ours.groups[0]) is FullAttentionManager
        self._full_groups = [
            index
            for index, group in enumerate(ours.groups)
            if isinstance(group, FullAttentionManager)
        ]

    def step(self):
        events, stock_events = self._step_ours(), self.stock.step()
        assert _schedule(self.ours) == _schedule(self.stock), "law 1"
        assert self.ours.resident() == self.stock.resident(), "law 1"
        for payload in self.ours.payloads:
            _vllm_decoder.decode(payload)  # law 6
        self.ours.payloads.clear()
        if not self.ours.finished_a_step:
            return

        # A connector's events close the batch, and are the stock engine's to the letter.
        theirs, stocks = (len(tapped) for tapped in self._from_connector)
        events, connector_events = _split(events, theirs)
        stock_events, stock_connector_events = _split(stock_events, stocks)
        assert connector_events == stock_connector_events
        self.seen["connector event"] += theirs

        self._resident_before = set(self._copies)
        self._check_residency(events)
        self._check_labels(events)
        if self._plain:
            assert _blocks(events) == _blocks(stock_events)

    def _step_ours(self):
        try:
            return self.ours.step()
        except ValueError as error:
            if "free blocks from the pool" not in str(error):
                raise
            with pytest.raises(ValueError, match=str(error)):  # law 1
                self.stock.step()
            raise PoolOverdrawnError from error

    def _check_residency(self, events):
        copies = self._copies
        for event in events:
            if isinstance(event, AllBlocksCleared):
                self.seen["CLEARED"] += 1
                self._copies = copies = Counter({k: n for k, n in copies.items() if k[0] != "GPU"})
                continue
            assert event.block_hashes
            self.seen[label(event) if isinstance(event, BlockStored) else "REMOVED"] += 1
            for key in _entries(event):
                if isinstance(event, BlockRemoved):
                    assert copies[key] > 0, "law 2"
                    copies[key] -= 1
                elif event.origin == "REUSED":
                    assert copies[key] > 0, "law 3"
                else:
                    copies[key] += 1
        self._copies = +copies
        assert self._copies == self.ours.resident(), "law 2"

    def _check_labels(self, events):
        """Walk the stores and the oracle's notes side by side (laws 3, 4 and 5)."""
        stores = [event for event in events if isinstance(event, BlockStored)]
        spans = [span(self.ours, self.requests[event.request_id], event) for event in stores]
        pending = list(zip(stores, spans, strict=True))
        notes, self._oracle.notes = self._oracle.notes, []
        while notes:
            name, what, detail = notes[0]
            if what == "hit":
                notes.pop(0)
                report = []
                while pending and (pending[0][0].request_id, pending[0][0].origin) == (
                    name,
                    "REUSED",
                ):
                    report.append(pending.pop(0))
                self._check_hit(self.requests[name], detail, report)
            else:
                assert pending, f"no store for {notes[0]}"
                event, _ = pending.pop(0)
                stored = [(event.request_id, label(event), key) for key in _entries(event)]
                assert stored == notes[: len(stored)]
                assert event.load_seconds is None or event.promotion == "LOADED"
                del notes[: len(stored)]
        assert pending == []

    def _check_hit(self, request, num_tokens, report):
        if not (self._report_all or request.kv_cache_report_mode == "full"):
            assert report == []
            return
        self.seen["hit after preemption"] += request.num_preemptions > 0
        assert all(end <= num_tokens for _, (_, end) in report)
        for index in self._full_groups:
            group = self.ours.groups[index]
            reused = sum(end - start for event, (start, end) in report if event.group_idx == index)
            if reused != num_tokens:  # the documented limit: no entry ends where the hit does
                tail = group.block_pool.medium, index, self.ours.hash_at(request, num_tokens)
                assert num_tokens - num_tokens % group.block_size <= reused < num_tokens
                assert tail not in self._resident_before & set(self._copies)
                self.seen["hit without an entry"] += 1


def _tap_connector(engine):
    """A list that holds the events of the connector's last `take_events`."""
    taken = []
    if (connector := engine.scheduler.connector) is not None:
        take = connector.take_events

        def take_events():
            taken[:] = take()
            return list(taken)

        connector.take_events = take_events
    return taken


def _split(events, tail):
    return events[: len(events) - tail], events[len(events) - tail :]


def _entries(event):
    return [(event.medium, event.group_idx, block_hash) for block_hash in event.block_hashes]


def _schedule(engine):
    step, running = engine.scheduled, engine.scheduled.scheduled_cached_reqs
    return (
        step.num_scheduled_tokens,
        step.finished_req_ids,
        [(new.req_id, new.num_computed_tokens, new.block_ids) for new in step.scheduled_new_reqs],
        (running.req_ids, running.num_computed_tokens, running.new_block_ids),
        [
            [block.block_id for block in pool.free_block_queue.get_all_free_blocks()]
            for pool in engine.pools
        ],
    )


def _blocks(events):
    """A stream block by block, without the added fields and without reuse reports."""
    blocks = []
    for event in events:
        if isinstance(event, AllBlocksCleared):
            blocks.append(event)
        elif isinstance(event, BlockRemoved):
            blocks += [msgspec.structs.replace(event, block_hashes=[h]) for h in event.block_hashes]
        elif event.origin != "REUSED":
            size, parents = event.block_size, [event.parent_block_hash, *event.block_hashes]
            lookahead = event.lookahead_token_ids
            blocks += [
                msgspec.structs.replace(
                    event,
                    block_hashes=[block_hash],
                    parent_block_hash=parents[index],
                    token_ids=event.token_ids[index * size : (index + 1) * size],
                    extra_keys=[event.extra_keys[index]],
                    lookahead_token_ids=lookahead and [lookahead[index]],
                    **dict.fromkeys(ADDED_FIELDS),
                )
                for index, block_hash in enumerate(event.block_hashes)
            ]
    return blocks
