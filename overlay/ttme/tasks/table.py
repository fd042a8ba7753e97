"""Parsing numbers in text or CSV. A single row or column is a list, and anything larger is a matrix."""

import csv
import re
from pathlib import Path

from ttme.exceptions import UsageError
from ttme.tasks.numbers import MAX_NUMBERS
from ttme.utils.text import truncate_text

Rows = list[tuple[int, list[str]]]  # (line number, cells)

# A spreadsheet's #N/A or #DIV/0! is an invalid value, and must not be removed as a comment.
_COMMENT_PATTERN = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*")
# An invalid value in the first row must not be parsed as a header.
_VALUE_WORD_PATTERN = re.compile(r"nan|inf|infinity|true|false|null|none|n/?a", re.IGNORECASE)


def parse_table_entries(path: Path, text: str) -> dict[str, Rows]:
    """Return the rows by entry name. With a header, each column is an entry, and the whole table is `all`."""
    rows = _parse_rows(path, text)
    if not rows:
        return {}
    first_row = rows[0][1]
    # A data frame's index: an empty header cell, above 0, 1, 2, ...
    has_index = len(first_row) > 1 and [cells[0] for _, cells in rows] == ["", *map(str, range(len(rows) - 1))]
    if has_index:
        rows = [(line, cells[1:]) for line, cells in rows]
    header = rows.pop(0)[1] if len(rows) > 1 and (has_index or all(map(_is_label, first_row))) else None
    width = len(header or rows[0][1])
    for line, cells in rows:
        if len(cells) > width or (len(cells) < width and not header):
            raise UsageError(
                f"{path}, line {line}: this row has {len(cells)} cells and the first has {width}. "
                "Give every row the same number, and write decimals with a point."
            )
    if not header or width == 1:
        return {header[0] if header else "": rows}
    if len(set(header)) < width:
        raise UsageError(f"{path}: two columns have the same name.")
    if width * len(rows) > 4 * MAX_NUMBERS:
        raise _build_size_error(path)
    rows = [(line, cells + [""] * (width - len(cells))) for line, cells in rows]
    columns = {name: [(line, [cells[i]]) for line, cells in rows] for i, name in enumerate(header)}
    return {"all": rows} | columns


def to_numbers(path: Path, rows: Rows) -> list[float] | list[list[float]]:
    table = [[_parse_number(cell, path, line) for cell in cells] for line, cells in rows]
    if len(table[0]) == 1:
        return [row[0] for row in table]
    return table[0] if len(table) == 1 else table


def _parse_rows(path: Path, text: str) -> Rows:
    lines = _COMMENT_PATTERN.sub("", text).split("\n")
    # One separator for the whole file, so that a decimal comma beside semicolons is rejected, not split.
    content = "".join(lines)
    separator = next((character for character in ";," if character in content), None)
    if "\t" in content and path.suffix.lower() in (".csv", ".tsv") and not re.search("[;,]\t", content):
        separator = "\t"
    rows: Rows = []
    cell_count = 0
    for number, line in enumerate(lines, 1):
        if not (line := line.rstrip(f"{separator or ''} \t")):
            continue
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if separator else []
        except csv.Error as error:
            raise UsageError(f"{path}, line {number}: {error}.") from None
        cells = [cell.strip() for cell in cells] or [cell.strip('"') for cell in line.split()]
        if cells and not (separator or rows) and all(map(_is_label, cells)) and _is_single_column(lines[number:]):
            cells = [" ".join(cells)]  # a title of several words
        if (cell_count := cell_count + len(cells)) > 4 * MAX_NUMBERS:  # allows for other columns
            raise _build_size_error(path)
        if cells:
            rows.append((number, cells))
    return rows


def _is_single_column(lines: list[str]) -> bool:
    return all(len(line.split()) <= 1 for line in lines)


def _is_label(cell: str) -> bool:
    return cell[:1].isalpha() and not _VALUE_WORD_PATTERN.fullmatch(cell)


def _parse_number(cell: str, path: Path, line_number: int) -> float:
    cell = cell.replace("\N{MINUS SIGN}", "-")
    try:
        return int(cell) if re.fullmatch(r"[+-]?\d{1,18}", cell) else float(cell)
    except ValueError:
        reason = f"{truncate_text(cell, 40)!r} is not a number" if cell else "a cell is empty"
        hint = " Write decimals with a point, and no other separator." if "," in cell else ""
        raise UsageError(f"{path}, line {line_number}: {reason}.{hint}") from None


def _build_size_error(path: Path) -> UsageError:
    return UsageError(f"{path}: it contains more than {MAX_NUMBERS:,} numbers.")
