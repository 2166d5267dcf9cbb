"""Event streams as text. NEW(0:8) covers a request's tokens 0 to 8; REMOVED(6) its first 6."""

from vllm_kvevents.schema import BlockRemoved, BlockStored

from .events import label


def prefix_lengths(engine, request):
    """For each wire hash of the request, the length of the prefix that it stands for."""
    ends = range(0, (len(request.block_hashes) + 1) * engine.hash_size, engine.hash_size)
    return {engine.hash_at(request, end): end for end in ends}


def span(engine, request, event):
    """The tokens that a store covers, after checking that it is well-formed (law 5)."""
    size, count = event.block_size, len(event.block_hashes)
    start = prefix_lengths(engine, request)[event.parent_block_hash]
    ends = [start + size * (index + 1) for index in range(count)]
    assert count and size
    assert event.block_hashes == [engine.hash_at(request, end) for end in ends]
    assert event.token_ids == request.all_token_ids[start : ends[-1]]
    assert len(event.token_ids) == count * size
    group_size = engine.groups[event.group_idx].block_size
    assert start % group_size == 0
    assert size == group_size or (count == 1 and size < group_size)
    assert len(event.extra_keys) == count
    lookahead = [request.all_token_ids[end : end + engine.lookahead] for end in ends]
    assert event.lookahead_token_ids == (lookahead if engine.lookahead else None)
    return start, ends[-1]


def show(engine, request, events, group=0):
    lengths = prefix_lengths(engine, request)
    words = []
    for event in events:
        if isinstance(event, BlockRemoved) and event.group_idx == group:
            words += [f"REMOVED({lengths[key]})" for key in event.block_hashes if key in lengths]
        elif (
            isinstance(event, BlockStored)
            and event.group_idx == group
            and event.request_id == request.request_id
        ):
            words.append("{}({}:{})".format(label(event), *span(engine, request, event)))
    return " ".join(words)
