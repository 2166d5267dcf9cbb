"""A request's tokens and hashes, put together from its stores."""

from dataclasses import dataclass, field

from ...schema import Admission, BlockHash, BlockStored
from ...updates import StreamId
from .token_text import as_text

_UNKNOWN_TOKEN = "\U0010ffff"


@dataclass(slots=True, eq=False)
class Prompt:
    """One request on one engine. Only its full blocks are ever stored, and so known.

    Attributes:
        request_id: the engine's id for it.
        stream: its engine.
        number: its place among all requests, by their first stores.
        block_size: the tokens in each of its blocks.
        admission: that of its first admission, if the engine sent it.
        hashes: of its blocks so far, generated ones included.
        text: the tokens of its prompt, from `as_text`. Empty in a recording without tokens.
        hidden: the first tokens of `text` up to here include stand-ins. They were reused without
            their tokens, and stored before the recording began.
        known: its leading tokens whose hashes some engine had stored before. A miss on those is
            due to an eviction or to the routing, not to the prompt.
        holder: a recent request that had all of those.
        hit: its leading tokens that were reused or loaded.
        resident: its leading tokens that were hit, or had a copy on its engine all the same.
        cold_tokens: the tokens of its prompt that no engine had stored.
        salt: its cache salt.
        adapter: the name of its LoRA adapter.
        media: where the first block of each of its images and embeddings starts, by their hash.
    """

    request_id: str
    stream: StreamId
    number: int
    block_size: int
    admission: Admission | None
    hashes: list[BlockHash] = field(default_factory=list, repr=False)
    text: str = field(default="", repr=False)
    hidden: int = 0
    known: int = 0
    holder: "Prompt | None" = field(default=None, repr=False)
    hit: int = 0
    resident: int = 0
    cold_tokens: int = 0
    salt: str | None = field(default=None, repr=False)
    adapter: str | None = None
    media: dict[str, int] = field(default_factory=dict, repr=False)
    is_diagnosed: bool = False
    generation: int = 0  # the history's, at its latest store
    _later_text: list[str] = field(default_factory=list, repr=False)  # all that follows `text`

    @property
    def num_tokens(self) -> int:
        """The tokens of its blocks so far."""
        return len(self.hashes) * self.block_size

    @property
    def length(self) -> int:
        """That of its whole prompt, as far as it is known."""
        return len(self.text) if self.admission is None else self.admission.prompt_tokens

    def add_tokens(self, store: BlockStored, first: int, count: int) -> None:
        """Take the tokens and keys of `count` blocks of a store, from its block `first` on."""
        size = self.block_size
        tokens = store.token_ids
        if count < len(store.block_hashes):
            tokens = tokens[first * size : (first + count) * size]
        self._later_text.append(as_text(tokens))
        keys = (store.extra_keys or [])[first : first + count]
        if keys.count(None) < len(keys):
            self._add_keys(keys, has_adapter=store.lora_name is not None)

    def add_tokens_of(self, other: "Prompt | None", end: int) -> None:
        """Take its tokens up to `end` from a request with the same hashes, if one is known."""
        start = self.num_tokens
        text = "" if other is None else other.tokens_up_to(end)[start:]
        if other is not None and len(text) == end - start:
            self.hidden = max(self.hidden, min(other.hidden, end))
            self.salt = other.salt
            self.media |= {key: at for key, at in other.media.items() if at < end}
        else:
            text = _UNKNOWN_TOKEN * (end - start)
            self.hidden = end
        self._later_text.append(text)

    def tokens_up_to(self, end: int) -> str:
        """Its first tokens, generated ones included."""
        if end <= len(self.text):
            return self.text[:end]
        return "".join([self.text, *self._later_text])[:end]

    def close(self) -> None:
        """All of its prompt that will be stored has been. Set that apart as `text`."""
        whole = "".join([self.text, *self._later_text])
        end = len(whole) if self.admission is None else self.admission.prompt_tokens
        self.text = whole[:end]
        self._later_text = [whole[end:]]

    def _add_keys(self, blocks: list[tuple[object, ...] | None], *, has_adapter: bool) -> None:
        """An adapter's name comes first. The only other text is the salt, on the first block."""
        for index, keys in enumerate(blocks):
            start = self.num_tokens + index * self.block_size
            for key in (keys or ())[has_adapter:]:
                if isinstance(key, str) and start == 0:
                    self.salt = key
                else:  # an image's hash comes with its offset in the block
                    name = key[0] if isinstance(key, list | tuple) and key else key
                    self.media.setdefault(str(name), start)
