"""What a real scheduler has published, as updates or as a recording."""

from tests.plain.made_up import A, B, record
from vllm_kvevents.schema import decode
from vllm_kvevents.updates import Batch, Synced


def updates(payloads):
    return [Synced(A), *(Batch(A, seq, decode(payload)) for seq, payload in enumerate(payloads))]


def text(number, tokens):
    return list(range(number << 12, (number << 12) + tokens))


def recording(path, *engines, **options):
    streams = (A, B)
    batches = [
        Batch(stream, seq, decode(payload))
        for stream, engine in zip(streams, engines, strict=False)
        for seq, payload in enumerate(engine.payloads)
    ]
    batches.sort(key=lambda each: each.batch.ts)
    return record(path, [*map(Synced, streams[: len(engines)]), *batches], **options)
