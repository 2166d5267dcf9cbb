"""Damaged recordings: what is lost, and what the reader says of it."""

import random
import re

import pytest

from tests.plain import format_1
from tests.plain.made_up import A, B, batch, new, record, removed
from tests.plain.recordings import EVERY_TYPE, FORMAT_1, flipped, read
from vllm_kvevents import CacheMirror, Health
from vllm_kvevents._recording import writer
from vllm_kvevents.updates import Batch, Gap, Snapshot, Synced

DAMAGE_GAP = "the recording is damaged"


def traffic(count, blocks):
    pick = random.Random(0)
    updates = [Synced(A), Synced(B)]
    for seq in range(count):
        hashes = [pick.getrandbits(64) for _ in range(blocks)]
        stream = (A, B)[seq % 2]
        updates.append(batch(new(*hashes), removed(hashes[0]), on=stream, seq=seq // 2, at=4e9))
        if seq % 25 == 24:
            updates.append(
                Snapshot(stream, seq // 2, [batch(new(each)).batch for each in hashes[:3]])
            )
    return updates


def frame_starts(data):
    offset = len(format_1.HEADER)
    while offset < len(data):
        yield offset
        offset += format_1.FRAME_HEAD.size + format_1.FRAME_HEAD.unpack_from(data, offset)[0]


def test_one_flipped_bit_costs_under_a_megabyte(tmp_path):
    updates = traffic(400, 1000)
    data = record(tmp_path / "whole", updates).read_bytes()
    found, flaws = read(tmp_path / "r", flipped(data, 1_000_000))
    lost_bytes = int(re.search(r"and ([\d,]+) bytes were not read", flaws)[1].replace(",", ""))
    lost_batches = 400 - sum(isinstance(update, Batch) for update in found)
    assert len(data) > 3_000_000
    assert 0 < lost_batches * len(data) / 400 < 1.2 * lost_bytes < 1_000_000
    assert found[-100:] == updates[-100:]


def test_a_reader_that_knows_no_marks_still_reads_the_file(tmp_path):
    records = format_1.read(record(tmp_path / "r", traffic(100, 1000)).read_bytes())
    kinds = [each["type"] for each in records]
    assert (kinds.count("batch"), kinds[-1]) == (100, "end")
    assert "mark" in kinds


def test_a_damaged_length_is_never_taken_for_a_file_that_was_cut(tmp_path):
    data = FORMAT_1.read_bytes()
    for start in frame_starts(data):
        for changed in (flipped(data, start + 1), flipped(data, start + 2, 0x80)):
            _, flaws = read(tmp_path / "r", changed)
            assert f"damaged at byte {start:,} " in flaws
            assert "Every whole record" not in flaws


def test_a_damaged_header_costs_nothing(tmp_path):
    data = record(tmp_path / "whole", EVERY_TYPE).read_bytes()
    for offset in range(len(format_1.HEADER)):
        updates, flaws = read(tmp_path / "r", flipped(data, offset))
        assert (updates, "header is damaged" in flaws) == (EVERY_TYPE, True)


def mutated(data, pick):
    for _ in range(pick.choice((1, 1, 2, 5))):
        at = pick.randrange(len(format_1.HEADER), len(data))
        size = pick.choice((1, 4, 300))
        kind = pick.choice(("flip", "flip", "zeros", "noise", "insert", "delete"))
        if kind == "flip":
            data = flipped(data, at, 1 << pick.randrange(8))
        else:
            new_bytes = {"zeros": bytes(size), "delete": b""}.get(kind, pick.randbytes(size))
            data = data[:at] + new_bytes + data[at + (0 if kind == "insert" else size) :]
    return data


@pytest.mark.parametrize("seed", range(3))
def test_no_damage_makes_up_an_update_or_hides_a_loss(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(writer, "_MARK_BYTES", 500)
    updates = traffic(60, 4)
    data = record(tmp_path / "whole", updates).read_bytes()
    pick = random.Random(seed)
    reached_the_end = 0
    for _ in range(150):
        found, flaws = read(tmp_path / "r", mutated(data, pick))
        assert flaws or found == updates
        assert "Every whole record" not in flaws or found == updates[: len(found)]
        mirror, truth = CacheMirror(), CacheMirror()
        rest = iter(updates)
        for update in found:
            mirror.apply(update)
            if isinstance(update, Gap) and update.reason == DAMAGE_GAP:
                continue
            for written in rest:
                truth.apply(written)
                if written == update:
                    break
            else:
                pytest.fail(f"{update} was not written, or not there")
            for stream in (A, B):
                if mirror.health(stream) is Health.EXACT:
                    assert mirror.blocks(stream) == truth.blocks(stream)
        reached_the_end += found[-1:] == updates[-1:]
    assert reached_the_end > 100
