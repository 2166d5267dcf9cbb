"""Spans as a flat Parquet table. Needs the `parquet` extra."""

from operator import attrgetter
from typing import Any, BinaryIO, Self

import pyarrow as pa
import pyarrow.parquet as pq

from .._analysis.accounting import GROUPINGS
from .._requests.run import Span
from .summary import hash_text

_ROWS_PER_GROUP = 32_768
_grouping_values = attrgetter(*GROUPINGS[:-1])
_SCHEMA = pa.schema(
    {
        "time": pa.timestamp("us", "UTC"),
        "source": pa.string(),
        "rank": pa.int64(),
        "topic": pa.string(),
        "medium": pa.string(),
        "group_idx": pa.int64(),  # "group" is a keyword of SQL
        "counted": pa.bool_(),
        "origin": pa.string(),
        "cause": pa.string(),
        "blocks": pa.int64(),
        "tokens": pa.int64(),
        "first_block": pa.string(),
        "request_id": pa.string(),
        "lora_name": pa.string(),
        "held_by": pa.string(),
        "evicted_seconds": pa.float64(),
        "load_seconds": pa.float64(),
        **dict.fromkeys(GROUPINGS, pa.string()),
    }
)


class ParquetTable:
    """Writes spans to `file`, a row group at a time. The table is whole once `with` ends."""

    def __init__(self, file: BinaryIO) -> None:
        self._writer = pq.ParquetWriter(file, _SCHEMA, compression="zstd")
        self._rows: list[tuple[Any, ...]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *exc_info: object) -> None:
        try:
            if error_type is None:
                self._flush()
        finally:
            self._writer.close()

    def add(self, span: Span) -> None:
        """Add the span as a row."""
        request = span.request
        source, rank, topic = span.stream
        self._rows.append(
            (
                round(span.time * 1e6),
                source,
                rank if rank < 1 << 63 else None,  # a larger rank would not fit the column
                topic,
                span.medium,
                span.group,
                span.counted,
                span.origin,
                span.cause,
                span.blocks,
                span.tokens,
                hash_text(span.hashes[0]) if span.hashes else None,
                span.request_id,
                span.lora_name,
                span.held_by,
                span.evicted_seconds,
                span.load_seconds,
                *(_grouping_values(request) if request else (None, None, None, span.lora_name)),
                str(span.stream),
            )
        )
        if len(self._rows) >= _ROWS_PER_GROUP:
            self._flush()

    def _flush(self) -> None:
        if self._rows:
            columns = [list(column) for column in zip(*self._rows, strict=True)]
            self._writer.write_table(pa.table(columns, schema=_SCHEMA))
            self._rows.clear()
