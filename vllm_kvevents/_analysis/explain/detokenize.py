"""Turns token ids back into text, for `--tokenizer`."""

from functools import partial
from pathlib import Path

from ..._errors import UserError, require
from ..._requests.logs.tokenizers import server_tokenizer
from ..diagnosis.places import Detokenize


def open_tokenizer(name: str) -> Detokenize:
    """That of a vLLM server's URL, a tokenizer.json or its folder, or a model on Hugging Face."""
    if server := server_tokenizer(name):
        return server.detokenize
    require("tokenizers", extra="tokenizer")
    from tokenizers import Tokenizer

    path = Path(name).expanduser()
    try:
        if path.is_dir():
            tokenizer = Tokenizer.from_file(str(path / "tokenizer.json"))
        elif path.exists() or name.startswith((".", "/", "~")):
            tokenizer = Tokenizer.from_file(str(path))
        else:
            tokenizer = Tokenizer.from_pretrained(name)
        if hasattr(tokenizer, "compile"):  # since tokenizers 1.0, only a compiled one decodes
            tokenizer = tokenizer.compile()
    except Exception as error:  # the library raises nothing narrower
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"cannot load a tokenizer.json from {name}: {cause}") from None
    return partial(tokenizer.decode, skip_special_tokens=False)
