"""The key under which a recording without tokens stores its hashes.

vLLM's hashes are not secret, so anyone who had them could confirm a guess at a prompt. Hashes
under a key still show which blocks are the same. So someone who can also send requests to a
recorded server can still confirm a guess, by finding the guess's blocks in another request.
"""

import hashlib
import os
import secrets
from array import array
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from msgspec.structs import replace

from .._cache.health import health_report, reported_health
from .._errors import UserError
from ..schema import AllBlocksCleared, BlockHash, BlockRemoved, BlockStored, KVEventBatch

KEY_VARIABLE = "KVEVENTS_RECORDING_KEY"
_LEAST_CHARACTERS = 16
_MOST_CHARACTERS = 4096
_MAKE_ONE = "`openssl rand -hex 32` makes one"


class HashKey:
    """Turns each hash into one that only the holder of `secret` could make.

    Attributes:
        id: tells keys apart, without revealing the key.
    """

    def __init__(self, secret: str) -> None:
        derived = hashlib.sha512(secret.encode(errors="surrogateescape")).digest()
        self.id = derived[:8].hex()
        self._bytes_key = derived[16:48]
        # AES on a single 16-byte block serves as a keyed hash. In ECB mode, one call then hides
        # all the hashes of a batch.
        self._encrypt = Cipher(algorithms.AES(derived[48:]), modes.ECB()).encryptor().update

    def hide(self, batch: KVEventBatch) -> None:
        """Replace every hash in the batch."""
        # Collect all the hashes, hide them in one call, and put them back in the same order.
        events = []
        hashes: list[BlockHash] = []
        for event in batch.events:
            if isinstance(event, AllBlocksCleared):
                continue
            if not (event.block_hashes or event.admission or isinstance(event, BlockStored)):
                continue
            if isinstance(event, BlockRemoved):
                _make_reports_hashless(event)
            elif event.parent_block_hash is not None:
                hashes.append(event.parent_block_hash)
            hashes += event.block_hashes
            if event.admission is not None:
                hashes += event.admission.landmarks
                hashes += event.admission.unit_hashes
                if event.admission.hit_hash is not None:
                    hashes.append(event.admission.hit_hash)
            events.append(event)
        hidden = iter(self._hide_hashes(hashes))
        for event in events:
            if isinstance(event, BlockStored) and event.parent_block_hash is not None:
                event.parent_block_hash = next(hidden)
            event.block_hashes = list(islice(hidden, len(event.block_hashes)))
            admission = event.admission
            if admission is not None:
                landmarks = tuple(islice(hidden, len(admission.landmarks)))
                unit_hashes = tuple(islice(hidden, len(admission.unit_hashes)))
                hit_hash = None if admission.hit_hash is None else next(hidden)
                event.admission = replace(
                    admission, landmarks=landmarks, unit_hashes=unit_hashes, hit_hash=hit_hash
                )

    def _hide_hashes(self, hashes: list[Any]) -> list[Any]:
        try:
            numbers = array("Q", hashes)
        except (OverflowError, TypeError):  # signed integers, or bytes
            return list(map(self._hide_hash, hashes))
        # Pad each 8-byte hash to one AES block, and keep the first 8 bytes of each result.
        blocks = array("Q", bytes(16 * len(numbers)))
        blocks[::2] = numbers
        encrypted = array("Q", self._encrypt(blocks.tobytes()))
        return encrypted[::2].tolist()

    def _hide_hash(self, block_hash: BlockHash) -> BlockHash:
        if isinstance(block_hash, bytes):
            return hashlib.blake2b(block_hash, key=self._bytes_key, digest_size=16).digest()
        block = (block_hash % 2**64).to_bytes(16, "little")
        return int.from_bytes(self._encrypt(block)[:8], "little")


def _make_reports_hashless(removal: BlockRemoved) -> None:
    """Give a health report the form with no hash, since hiding a hash would spoil the report."""
    health = reported_health(removal)
    if health is not None:
        removal.block_hashes = []
        removal.medium = health_report(health).medium


def find_key(file: Path | None, folder: Path | None, log: Callable[[str], None]) -> HashKey:
    """The key that was given, or else the user's own key, which is made at its first use.

    Args:
        file: the file that holds the key, if the user named one.
        folder: the folder of the recordings, if there is one. The key must not be in the folder,
            or it would be shared along with the recordings.
        log: is told if no key can be kept.

    Raises:
        UserError: the key cannot be used.
    """
    if file is None and os.environ.get(KEY_VARIABLE, "").strip():
        return _checked(os.environ[KEY_VARIABLE], KEY_VARIABLE)
    path = file or _users_key_path()
    if folder is not None and Path(os.path.realpath(path)).parent == folder.resolve():
        raise UserError(f"{path} is the key, and must not be in the folder of the recordings")
    if file is None and not os.path.exists(path):
        try:
            _create(path)
        except OSError as error:
            log(
                f"cannot keep a key in {path}: {error.strerror}. This run has a key of its own, "
                f"so its files cannot be joined with others. To share a key, set {KEY_VARIABLE}"
            )
            return HashKey(secrets.token_hex())
    try:
        with path.open(encoding="utf-8-sig") as opened:
            return _checked(opened.read(_MOST_CHARACTERS + 1), str(path))
    except OSError as error:
        raise UserError(f"cannot read the key in {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"the key in {path} is not UTF-8 text. {_MAKE_ONE}") from None


def _users_key_path() -> Path:
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(config, "vllm-kvevents", "recording-key")


def _create(path: Path) -> None:
    """Create a key file. If recorders start together, the first key stays, and appears whole."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        print(secrets.token_hex(), file=file, flush=True)
        os.fsync(file.fileno())
    try:
        os.link(draft, path)
    except FileExistsError:
        pass
    finally:
        draft.unlink()


def _checked(text: str, origin: str) -> HashKey:
    secret = text.strip()
    if not _LEAST_CHARACTERS <= len(secret) <= _MOST_CHARACTERS:
        raise UserError(
            f"the key in {origin} must have {_LEAST_CHARACTERS} to {_MOST_CHARACTERS:,} "
            f"characters that cannot be guessed. {_MAKE_ONE}"
        )
    return HashKey(secret)
