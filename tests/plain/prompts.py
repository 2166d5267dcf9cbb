"""Made-up requests with tokens, for tests of the diagnosis."""

from tests.plain.made_up import A, batch, stored
from vllm_kvevents import HashScheme, block_hashes
from vllm_kvevents.schema import Admission

CHAT = list(range(1000, 1200))
SIZE = 16


def request(name, tokens, *, hit=0, on=A, at=0.0, salt=None, generated=0, label="NEW", **fields):
    """One batch with a request's stores. Its hit is reported by hashes alone."""
    hashes = block_hashes(tokens, HashScheme(SIZE), cache_salt=salt)
    blocks = hit // SIZE
    common = dict(size=SIZE, request=name)
    events = [stored("REUSED", *hashes[:blocks], **common)] if blocks else []
    keys = [(salt,) if salt and not index else None for index in range(blocks, len(hashes))]
    parent = hashes[blocks - 1] if blocks else None
    rest = dict(parent=parent, tokens=tokens[hit : len(hashes) * SIZE], extra_keys=keys)
    load = fields.pop("load_seconds", None)
    events.append(stored(label, *hashes[blocks:], load_seconds=load, **rest, **common))
    events[0].admission = Admission(len(tokens) - generated, hit, **fields)
    return batch(*events, on=on, at=at)


def stamped(number):
    return [*CHAT[:9], number, *CHAT[10:]]
