"""Events as lines for a terminal. Text from the wire is untrusted, and token ids are private."""

from ._cache.health import reported_health
from .schema import BlockRemoved, BlockStored, Event
from .updates import Gap, Notice, Restarted, Snapshot, Stale, Synced, Trouble

# vLLM's default endpoint would publish every prompt on all interfaces, and at a fixed port, which
# only one server on a host can bind. With port 0, vLLM binds a free port of VLLM_HOST_IP.
HOW_TO_TURN_EVENTS_ON = (
    "start vLLM with VLLM_HOST_IP=127.0.0.1 and --kv-events-config "
    """'{"enable_kv_cache_events": true, "endpoint": "tcp://*:0", """
    """"replay_endpoint": "tcp://*:0"}'"""
)


def printable(text: str) -> str:
    """`text` with escape codes, line breaks and other invisible characters spelt out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def label(event: BlockStored) -> str:
    """The store's origin and promotion, such as "PROMOTED/LOADED"."""
    origin = event.origin or "UNLABELLED"
    return f"{origin}/{event.promotion}" if event.promotion else str(origin)


def is_about_blocks(event: Event) -> bool:
    """False if the event only carries one of the engine's records."""
    if not isinstance(event, BlockRemoved):
        return True
    return not (event.request_id or event.cached or event.engine)


def describe(event: Event) -> str:
    """One line for an event, in columns of fixed width."""
    if not isinstance(event, BlockStored | BlockRemoved):
        return "CLEARED"
    health = reported_health(event) if isinstance(event, BlockRemoved) else None
    if health is not None:
        return f"{'HEALTH':<17} the publisher says that what it sends is {health}"
    count = len(event.block_hashes)
    noun = "block" if count == 1 else "blocks"
    blocks = f"{count:>5} {noun:<6}"
    place = event.medium or "GPU"
    if event.group_idx:
        place += f" group {event.group_idx}"
    if isinstance(event, BlockRemoved):
        return printable(f"{'REMOVED':<17} {blocks} {'':>14}  {place}")
    line = f"{label(event):<17} {blocks} {count * event.block_size:>7} tokens  {place}"
    if event.request_id is not None:
        line += f"  {event.request_id}"
    if event.lora_name is not None:
        line += f"  LoRA {event.lora_name}"
    if event.load_seconds is not None:
        line += f"  loaded in {event.load_seconds * 1000:.1f} ms"
    return printable(line)


def describe_notice(update: Notice | Snapshot) -> str:
    """One line for an update that is not a batch."""
    match update:
        case Trouble():
            return printable(f"{update.source}: {update.reason}")
        case Gap(left=True):
            what = f"no longer followed: {update.reason}"
        case Gap(joined=True):
            what = "it was already running, so what its cache held before is unknown"
        case Gap():
            what = f"LOST {update.missed or 'an unknown number of'} batches: {update.reason}"
        case Restarted():
            what = "the engine restarted"
        case Stale():
            what = f"stale: {update.reason}"
        case Synced(cache_unknown=True):
            what = "in step, and idle"
        case Synced():
            what = "in step"
        case Snapshot(carried=True):
            what = f"its cache as of batch {update.seq} is carried over from an earlier file"
        case Snapshot(joined=True):
            what = (
                f"it was already running, and a snapshot gives its cache as of batch {update.seq}"
            )
        case Snapshot():
            what = f"took a snapshot as of batch {update.seq}, in place of missed batches"
    return printable(f"{update.stream}: {what}")
