"""Turns token ids back into text, for `--tokenizer`."""

from ..._requests.logs import tokenizers
from ..diagnosis.places import Detokenize


def open_tokenizer(name: str) -> Detokenize:
    """The `detokenize` of the same tokenizer that renders a log."""
    return tokenizers.open_tokenizer(name).detokenize
