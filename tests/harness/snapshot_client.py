"""Asks an engine for a snapshot, and counts the copies in the reply."""

from collections import Counter

import zmq
from msgspec import msgpack
from vllm.distributed.kv_events import KVEventBatch

from vllm_kvevents.schema import BlockStored, decode


def connect(kind, address):
    socket = zmq.Context.instance().socket(kind)
    socket.rcvtimeo, socket.linger = 20_000, 0
    socket.connect(address)
    return socket


def ask(address):
    with connect(zmq.REQ, address) as socket:
        socket.send(b"snapshot")
        seq, publisher_id, *payloads = socket.recv_multipart()
    for payload in payloads:
        assert len(msgpack.decode(payload, type=KVEventBatch).events) > 0
    events = [event for payload in payloads for event in decode(payload).events]
    return int.from_bytes(seq, signed=True), publisher_id, events


def count(events):
    copies = Counter()
    for event in events:
        keys = [(event.medium, event.group_idx, block_hash) for block_hash in event.block_hashes]
        (copies.update if isinstance(event, BlockStored) else copies.subtract)(keys)
        assert all(copies[key] >= 0 for key in keys)
    return +copies
