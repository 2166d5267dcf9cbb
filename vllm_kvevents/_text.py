"""Events as lines for a terminal. Text from the wire is untrusted, and token ids are private."""

from .schema import BlockRemoved, BlockStored, Event
from .updates import Gap, Notice, Restarted, Snapshot, Stale, Synced, Trouble


def printable(text: str) -> str:
    """`text` with escape codes, line breaks and other invisible characters spelt out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def label(event: BlockStored) -> str:
    return "/".join(filter(None, (event.origin or "UNLABELLED", event.promotion)))


def describe(event: Event) -> str:
    if not isinstance(event, BlockStored | BlockRemoved):
        return "CLEARED"
    count = len(event.block_hashes)
    blocks = f"{count:>5} block{' ' if count == 1 else 's'}"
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
    match update:
        case Trouble():
            return printable(f"{update.source}: {update.reason}")
        case Gap():
            what = f"LOST {update.missed or 'an unknown number of'} batches: {update.reason}"
        case Restarted():
            what = "the engine restarted"
        case Stale():
            what = f"stale: {update.reason}"
        case Synced():
            what = "in step"
        case Snapshot():
            what = f"took a snapshot as of batch {update.seq}, in place of missed batches"
    return printable(f"{update.stream}: {what}")
