"""The decoder on mutated and hostile payloads, in a process with little memory."""

import random
import resource
import subprocess
import sys
from collections import Counter
from pathlib import Path

from msgspec.msgpack import encode

from tests.plain.wire_forms import LABELLED, V0_22, store
from vllm_kvevents._fast_decoders import decode_without_tokens
from vllm_kvevents.schema import DecodeError, decode

MEMORY_CAP = 400 << 20
# Headers that promise four billion items, deep nesting, extension types and odd map keys.
SPLICES = [
    *(bytes([marker]) + b"\xff" * 4 for marker in (0xC6, 0xC9, 0xDB, 0xDD, 0xDF)),
    b"\x91" * 3000,
    b"\x81\x00" * 3000,
    b"\x81\x90\x00",
    b"\x81\x80\x00",
    b"\xc1",
    b"\xd7\xff" + b"\xff" * 8,
    b"\xc7\x0c\xff" + bytes(4) + b"\x7f" * 8,
]


def payloads():
    pick = random.Random(0)
    seeds = [
        encode([1.0, [store(**LABELLED), {"type": "BlockRemoved", "block_hashes": [b"h"]}], 0]),
        encode([1.0, [["BlockStored", *V0_22.values()], ["AllBlocksCleared"], {"type": "X"}]]),
    ]
    for _ in range(60_000):
        payload = bytearray(pick.choice(seeds))
        for _ in range(pick.randint(1, 3)):
            at = pick.randrange(len(payload))
            new = pick.choice((pick.randbytes(1), pick.randbytes(1), b"", pick.choice(SPLICES)))
            payload[at : at + pick.choice((0, 1, 1, 5))] = new
        yield bytes(payload)
    # Within every limit, and too much for this process.
    count = 20_000_000
    head = encode([0, [{"type": "BlockRemoved", "block_hashes": []}]])[:-1]
    yield head + b"\xdd" + count.to_bytes(4) + b"\xcd\x7f\x7f" * count


def fuzz():
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    outcomes = Counter()
    for payload in payloads():
        for decoder in (decode, decode_without_tokens):
            try:
                decoder(payload)
                outcomes["decoded"] += 1
            except DecodeError as error:
                outcomes["out of memory" if "memory" in str(error) else "refused"] += 1
    print(*(outcomes[name] for name in ("decoded", "refused", "out of memory")))


def test_the_decoder_raises_only_decode_error():
    command = [sys.executable, "-c", f"import {__name__} as module; module.fuzz()"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    decoded, refused, out_of_memory = map(int, output.split())
    assert decoded > 5000
    assert refused > 50_000
    assert out_of_memory == 2  # only the last payload, once for each decoder
