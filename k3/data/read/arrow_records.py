"""Rows of Parquet files, and of the Arrow files in which `datasets` saves."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from k3.data.read import limits
from k3.data.read.files import File
from k3.data.read.record import Broken, Place, Record, plain_keys
from k3.errors import UserError

_ROWS = 64


def arrow_records(file: File) -> Iterator[Record | Broken]:
    number = unpacked = 0
    with file.open() as stream:
        try:
            for batch in _batches(file, stream):
                limits.check_expansion(file.url, unpacked := unpacked + batch.nbytes, file.size)
                for index, row in enumerate(batch.to_pylist(maps_as_pydicts="lossy")):
                    place = Place(file.url, number := number + 1)
                    if min(batch.nbytes, batch.slice(index, 1).nbytes) > limits.RECORD_SIZE:
                        yield Broken(place, limits.TOO_LARGE)
                    else:
                        yield Record(place, plain_keys({k: _own(v) for k, v in row.items()}))
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"{file.url}:{number + 1}: damaged or cut short: {error}") from None


def _batches(file: File, stream: BinaryIO) -> Iterator[pa.RecordBatch]:
    magic = stream.read(6)
    stream.seek(0)
    if magic == b"ARROW1":
        reader = pa.ipc.open_file(stream)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    elif file.suffix == ".arrow":
        yield from pa.ipc.open_stream(stream)
    else:
        table = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        limits.check_expansion(file.url, sum(g.total_byte_size for g in groups), file.size)
        yield from table.iter_batches(_ROWS, use_threads=False)


def _own(value: Any) -> Any:
    """A column of structs gives every row the keys of all others, as nulls."""
    if isinstance(value, dict):
        return {key: _own(part) for key, part in value.items() if part is not None}
    return [_own(part) for part in value] if isinstance(value, list) else value
