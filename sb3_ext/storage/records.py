"""Rows of JSON Lines and CSV files, read as people and spreadsheets really save them."""

import csv
import io
import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from sb3_ext.errors import InputError

Record = tuple[int, dict[str, Any]]

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def decode_text(raw: bytes, name: str | Path) -> str:
    """Decode the contents of the file `name`, which an editor or a spreadsheet may have saved."""
    # Seven characters of UTF-16 are the fewest that tell it from the others.
    fits = from_bytes(
        raw, steps=1, chunk_size=14, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    if not fits:
        raise InputError(f"{name} is not a text file in UTF-8, UTF-16, UTF-32 or Windows-1252")
    # The library counts emoji and arrows against UTF-8, though no other text is valid UTF-8 by chance.
    return str(min(fits, key=lambda fit: fit.encoding != "utf_8" or "\0" in str(fit)))


def read_text(path: str | Path) -> str:
    """The file's text with plain line ends."""
    try:
        text = decode_text(Path(path).read_bytes(), path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if "\0" in text:
        raise InputError(f"{path} is not a text file")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped. Joining files leaves byte order marks in the middle."""
    lines = (line.lstrip("\ufeff").strip() for line in text.split("\n"))
    return ((number, line) for number, line in enumerate(lines, 1) if line)


def read_records(path: str | Path, columns: Sequence[str]) -> Iterator[Record]:
    """Each row with its line number. Keys are in lower case, and every row has `columns`."""
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{path} is empty")
    is_json = Path(path).suffix.lower() == ".jsonl" or text.lstrip().startswith("{")
    for line, row in _json_rows(path, text) if is_json else _csv_rows(path, text, columns):
        if missing := [column for column in columns if column not in row]:
            raise InputError(f"{path}:{line}: the row has no {missing[0]!r}")
        yield line, row


def _json_rows(path: str | Path, text: str) -> Iterator[Record]:
    for number, line in numbered_lines(text):
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}:{number}: not valid JSON: {getattr(error, 'msg', error)}") from error
        if not isinstance(row, dict):
            raise InputError(f"{path}:{number}: expected one JSON object on each line")
        yield number, {key.strip().lower(): value for key, value in row.items() if value is not None}


def _csv_rows(path: str | Path, text: str, columns: Sequence[str]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    for delimiter in ",;\t|":
        rows = _cells(text, delimiter)
        lowered = ([cell.lower() for cell in cells] for _, cells, _ in rows)
        header = next((names for names in lowered if set(columns) <= set(names)), None)
        if header is None:
            continue
        for line, cells, source in rows:
            if not _closes_its_quotes(source, delimiter):
                raise InputError(f'{path}:{line}: a quote (") opens a cell and is not closed. Close it or remove it.')
            if any(cells[len(header) :]):
                raise InputError(f"{path}:{line}: more cells than the header has; quote any cell with {delimiter!r}")
            if any(cells) and [cell.lower() for cell in cells] != header:
                yield line, {name: cell for name, cell in zip(header, cells, strict=False) if cell}
        return
    raise InputError(f"{path}: expected JSON Lines, or CSV whose header names {', '.join(map(repr, columns))}")


def _cells(text: str, delimiter: str) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each row's line number, its cells, and the lines that it was read from."""
    lines = [*io.StringIO(text), "\n"]  # so that a quote left open on the last line runs on too
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    first_line = 1
    for cells in reader:
        yield first_line, [cell.lstrip("\ufeff").strip() for cell in cells], lines[first_line - 1 : reader.line_num]
        first_line = reader.line_num + 1


def _closes_its_quotes(lines: list[str], delimiter: str) -> bool:
    """A row that runs over several lines must be strict CSV, or a stray quote has swallowed the rows after it."""
    if len(lines) == 1:
        return True
    unpadded = (re.sub('" +', '"', line) for line in lines)
    try:
        list(csv.reader(unpadded, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True
