"""Turns token ids back into text, for `explain --tokenizer`."""

import http.client
import json
import urllib.error
import urllib.request
from functools import partial
from pathlib import Path

import msgspec

from .._analysis.explain.divergence import Detokenize
from .._errors import UserError
from .._extras import require

_TIMEOUT_SECONDS = 30
_MAX_REPLY_BYTES = 1 << 20
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class _Detokenized(msgspec.Struct):
    prompt: str


def open_tokenizer(name: str) -> Detokenize:
    """That of a vLLM server's URL, a tokenizer.json or its folder, or a model on Hugging Face."""
    if name.lower().startswith(("http://", "https://")):
        return partial(_ask_server, name.rstrip("/").removesuffix("/v1"))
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
    except Exception as error:  # the library raises nothing narrower
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"cannot load a tokenizer.json from {name}: {cause}") from None
    return partial(tokenizer.decode, skip_special_tokens=False)


def _ask_server(url: str, token_ids: list[int]) -> str:
    body = json.dumps({"tokens": token_ids}).encode()
    try:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url}/detokenize", body, headers)
        with _direct.open(request, timeout=_TIMEOUT_SECONDS) as reply:
            return msgspec.json.decode(reply.read(_MAX_REPLY_BYTES), type=_Detokenized).prompt
    except urllib.error.HTTPError as error:
        raise UserError(f"--tokenizer: /detokenize gives HTTP {error.code}") from None
    except msgspec.DecodeError:
        raise UserError("--tokenizer: the reply of /detokenize is not vLLM's") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", type(error).__name__)
        raise UserError(f"--tokenizer: the server cannot be reached: {cause}") from None
