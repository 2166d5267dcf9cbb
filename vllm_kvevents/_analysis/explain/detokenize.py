"""Turns token ids back into text, for `explain --tokenizer`."""

import http.client
from functools import partial
from http import HTTPStatus
from pathlib import Path

import msgspec

from ..._errors import UserError
from ..._extras import require
from ..._subscribe import http_client
from ..._subscribe.addresses import server_root
from ..._subscribe.credentials import authorization, cause_of_status
from ..._subscribe.source import Source
from ..diagnosis.places import Detokenize

_TIMEOUT_SECONDS = 30
_MAX_REPLY_BYTES = 1 << 26  # it may be a whole prompt


class _Detokenized(msgspec.Struct):
    prompt: str


def open_tokenizer(name: str) -> Detokenize:
    """That of a vLLM server's URL, a tokenizer.json or its folder, or a model on Hugging Face."""
    if name.lower().startswith(("http://", "https://")):
        try:
            return partial(_ask_server, Source(name))
        except ValueError as error:
            raise UserError(f"--tokenizer: {error}") from None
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


def _ask_server(server: Source, token_ids: list[int]) -> str:
    url = server_root(server.address) + "/detokenize"
    body = msgspec.json.encode({"tokens": token_ids})
    try:
        credentials = authorization(server)
        reply = http_client.fetch(url, credentials, _TIMEOUT_SECONDS, _MAX_REPLY_BYTES, body)
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = "its reply is not HTTP" if isinstance(error, http.client.HTTPException) else error
        raise UserError(f"--tokenizer: the server cannot be reached: {cause}") from None
    if reply.status != HTTPStatus.OK:
        cause = cause_of_status(reply.status, sent_credentials=credentials is not None)
        raise UserError(f"--tokenizer: /detokenize gives HTTP {reply.status}. {cause}")
    try:
        return msgspec.json.decode(reply.body, type=_Detokenized).prompt
    except (msgspec.DecodeError, ValueError):
        raise UserError("--tokenizer: the reply of /detokenize is not vLLM's") from None
