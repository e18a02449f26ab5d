"""Reading a CSV or Parquet file into a frame whose index is the line, or row, that each entry came from."""

import csv
import io
import itertools
import unicodedata
from collections.abc import Collection
from pathlib import Path

import charset_normalizer
import pandas

from .dataset import MOST_NUMBERS
from .schema import column_key

__all__ = ["MOST_COLUMNS", "read_table"]

MOST_BYTES, MOST_COLUMNS = 2**31, 20_000
_LINES_SEARCHED = 200
_DELIMITERS = ",;\t|"


def read_table(path: Path, wanted: Collection[str]) -> pandas.DataFrame:
    """The header is the first row that has the most of the `wanted` column names. A CSV's cells stay text."""
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MOST_BYTES // 2**30} GiB.")
    if path.suffix.lower() in (".parquet", ".pq"):
        return _read_parquet(path)
    if path.suffix.lower() in (".xls", ".xlsx", ".ods", ".gz", ".zip"):
        raise ValueError(f"{path} is not plain text. Save it as CSV or Parquet.")
    decoded = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best()
    if decoded is None:
        raise ValueError(f"{path} is not text. Save it as CSV in UTF-8.")
    text = io.StringIO(unicodedata.normalize("NFC", str(decoded)), newline=None)
    try:
        delimiter, skipped, width = _find_header(list(itertools.islice(text, _LINES_SEARCHED)), wanted, path)
        text.seek(0)
        for _ in range(skipped):
            next(text)
        options = {"keep_default_na": False, "skip_blank_lines": False, "skipinitialspace": delimiter != "\t"}
        cells = pandas.read_csv(
            text, sep=delimiter, header=None, names=range(width), dtype="string[pyarrow]", **options
        )
    except (csv.Error, pandas.errors.ParserError) as error:
        raise ValueError(f"{path} is not a regular table, counting from its header: {str(error).strip()}") from None
    cells = cells.fillna("").apply(lambda column: column.str.strip())
    cells.index = pandas.RangeIndex(skipped + 1, skipped + 1 + len(cells), name="line")
    is_kept = (cells != "").any(axis=1)
    if width == 1:  # Here a blank row between others is an empty cell.
        is_kept = is_kept[::-1].cummax()[::-1]
    frame = _named_columns(cells[is_kept], path)
    frame.attrs["delimiter"] = delimiter
    return frame


def _find_header(lines: list[str], wanted: Collection[str], path: Path) -> tuple[str, int, int]:
    """The delimiter, how many lines come before the header, and the most cells in a row."""
    keys = set(map(column_key, wanted))

    def cells(line: str, delimiter: str) -> list[str]:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != "\t"), [])

    def merit(delimiter: str, number: int) -> tuple[int, int, int]:
        names = [column_key(cell) for cell in cells(lines[number], delimiter) if cell.strip()]
        return len(keys.intersection(names)), min(len(names), 3), -number

    candidates = list(itertools.product(_DELIMITERS, range(len(lines))))
    if not candidates or not merit(*(best := max(candidates, key=lambda pair: merit(*pair))))[0]:
        first = next((line.strip()[:120] for line in lines if line.strip()), "")
        raise ValueError(f"{path} has no header with the column {next(iter(wanted))!r}. It starts with: {first!r}.")
    delimiter, number = best
    width = max(len(cells(line, delimiter)) for line in lines[number:])
    if width > MOST_COLUMNS:
        raise ValueError(f"{path} has more than the limit of {MOST_COLUMNS:,} columns.")
    return delimiter, number, width


def _named_columns(cells: pandas.DataFrame, path: Path) -> pandas.DataFrame:
    header, body = cells.iloc[0], cells.iloc[1:]
    for position in header.index[header == ""]:
        filled = body[position][body[position] != ""]
        # A frame that was saved with its index has one such column, of row numbers.
        is_index = position == 0 and filled.str.fullmatch(r"\d+").all() and filled.is_unique
        if len(filled) and not is_index:
            raise ValueError(f"Line {filled.index[0]} of {path} has {filled.iloc[0]!r} in a column with no name.")
    return body.loc[:, (header != "").to_numpy()].set_axis(list(header[header != ""]), axis=1)


def _read_parquet(path: Path) -> pandas.DataFrame:
    import pyarrow.parquet

    try:
        size = pyarrow.parquet.read_metadata(path)
        if size.num_rows * size.num_columns > MOST_NUMBERS:
            raise ValueError(f"{path} has more than the limit of {MOST_NUMBERS:,} cells.")
        frame = pandas.read_parquet(path)
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} is cut short, or not a Parquet file.") from error
    return frame.set_axis(pandas.RangeIndex(1, len(frame) + 1, name="row"))
