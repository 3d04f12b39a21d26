"""Reads the rows of a JSONL, CSV, TSV or Parquet file."""

import csv
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from headrace.errors import needs_extra

Rows: TypeAlias = Iterator[tuple[str, Any]]
"""Each row's place, such as `line 3`, and its value."""

SUFFIXES = ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet"
MAX_FILE_BYTES = 2**30


def rows(path: Path) -> Rows:
    """Raises ValueError or OSError, with the place if there is one."""
    suffix = path.suffix.lower()
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError("it is larger than 1 GiB")
    if suffix not in SUFFIXES:
        raise ValueError(f"its name must end in one of {', '.join(SUFFIXES)}")
    if suffix == ".parquet":
        yield from _parquet(path)
        return
    try:
        with path.open(encoding="utf-8-sig", newline="") as lines:
            yield from _table(lines, suffix) if suffix in (".csv", ".tsv") else _json_lines(lines)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8: save it as UTF-8") from None


def _json_lines(lines: Iterable[str]) -> Rows:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield f"line {number}", json.loads(line)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                raise ValueError(f"line {number}: not JSON ({reason}); each line must hold one object") from None


def _table(source: Iterable[str], suffix: str) -> Rows:
    lines = list(source)
    first = next((line for line in lines if line.strip()), "")
    separator = max("\t,;" if suffix == ".tsv" else ",;\t", key=first.count)
    csv.field_size_limit(MAX_FILE_BYTES)
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
    header: list[str] = []
    start = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                if header:
                    yield f"line {start}", _record(header, cells)
                else:
                    header = _header(cells)
            start = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {start}: {error}: check its quotes, and that the header comes first") from None


def _header(cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    folded = [name.lower() for name in names if name]
    if twice := [name for name in folded if folded.count(name) > 1]:
        raise csv.Error(f"two columns are named {twice[0]!r}")
    return names


def _record(header: list[str], cells: list[str]) -> dict[str, str]:
    if any(header[len(cells) :]) or any(map(str.strip, cells[len(header) :])):
        raise csv.Error(f"it has {len(cells)} cells, but the header has {len(header)}")
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _parquet(path: Path) -> Rows:
    with needs_extra("agents"):
        import pyarrow.parquet  # type: ignore[import-untyped,unused-ignore]

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            records = (record for batch in file.iter_batches() for record in batch.to_pylist())
            yield from ((f"row {number}", record) for number, record in enumerate(records, 1))
    except pyarrow.ArrowException as error:
        raise ValueError(f"it cannot be read as Parquet: {error}") from None
