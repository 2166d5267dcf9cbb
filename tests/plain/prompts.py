"""Made-up requests with tokens, for tests of the diagnosis."""

from tests.plain.made_up import A, admission_of, batch, ended, stored
from vllm_kvevents import HashScheme, block_hashes
from vllm_kvevents.schema import Admission

CHAT = list(range(1000, 1200))
SIZE = 16


def request(name, tokens, *, hit=0, on=A, at=0.0, salt=None, generated=0, label="NEW", **fields):
    """One batch with a request's admission, stores and ending. Its hit's store has no tokens.

    The last `generated` of the tokens are the reply. `fields` go into the admission.
    """
    hashes = block_hashes(tokens, HashScheme(SIZE), cache_salt=salt)
    blocks = hit // SIZE
    common = dict(size=SIZE, request=name)
    events = [stored("REUSED", *hashes[:blocks], **common)] if blocks else []
    keys = [(salt,) if salt and not index else None for index in range(blocks, len(hashes))]
    parent = hashes[blocks - 1] if blocks else None
    rest = dict(parent=parent, tokens=tokens[hit : len(hashes) * SIZE], extra_keys=keys)
    load = fields.pop("load_seconds", None)
    events.append(stored(label, *hashes[blocks:], load_seconds=load, **rest, **common))
    prompt_tokens = len(tokens) - generated
    loaded = len(hashes) * SIZE - hit if label == "PROMOTED/LOADED" else 0
    fields |= dict(prompt_tokens=prompt_tokens, hit_tokens=hit + loaded, loaded_tokens=loaded)
    events[0].admission = admission_of(hashes[: prompt_tokens // SIZE], blocks, size=SIZE, **fields)
    # The reply's last token is never stored.
    ending = ended(name, prompt_tokens, generated + 1, at=at, loaded_tokens=loaded)
    return batch(*events, ending, on=on, at=at)


def request_of_plugin_0_1(name, tokens, *, hit=0, on=A):
    """As `request`, but with no ending, and with an admission of only the length and the hit."""
    *stores, _ = request(name, tokens, hit=hit).batch.events
    stores[0].admission = Admission(len(tokens), hit)
    return batch(*stores, on=on)


def stamped(number):
    return [*CHAT[:9], number, *CHAT[10:]]
