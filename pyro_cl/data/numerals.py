"""Numbers that are written as text, with a decimal point or a decimal comma."""

import numpy as np
import pandas

__all__ = ["cell_error", "decimal_marks", "is_missing", "looks_numeric", "parse_numbers"]

_SPACE = "[ '\u2019\u00a0\u202f]"
_SIGN, _EXPONENT = "[-+\u2212]?", r"(?:[eE][-+]?\d+)?"
_PATTERNS = {
    mark: rf"{_SIGN}(?:(?:\d+|[1-9]\d{{0,2}}(?:(?:[{other}]|{_SPACE})\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+){_EXPONENT}"
    for mark, other in (".,", ",.")
}
_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "?"]
_WITH_UNIT = r"[-+(]*[$€£¥]? ?[-+]?[\d.,' ]*\d ?[%$€£¥]?[-)]?"


def cell_error(column: pandas.Series, wrong: np.ndarray, problem: str) -> ValueError:
    """An error that names the first wrong cell. `problem` may use {cell}."""
    first = int(np.flatnonzero(wrong)[0])
    where = f"{str(column.index.name or 'row').capitalize()} {column.index[first]}, column {column.name!r}"
    return ValueError(f"{where}: {problem.format(cell=repr(str(column.iloc[first])))}")


def _matches(column: pandas.Series, pattern: str) -> np.ndarray:
    return column.str.fullmatch(pattern).to_numpy(bool)


def is_missing(column: pandas.Series) -> np.ndarray:
    return column.isin(_MISSING).to_numpy(bool)


def looks_numeric(column: pandas.Series) -> bool:
    """Whether most cells are numbers. The rest are then mistakes, not categories."""
    sample = column[~is_missing(column)]
    sample = sample.iloc[:: max(1, len(sample) // 1000)]
    return sample.empty or bool(_matches(sample, "|".join([*_PATTERNS.values(), _WITH_UNIT])).mean() >= 0.5)


def decimal_marks(column: pandas.Series) -> set[str]:
    """The marks that some cell allows, and that the other mark could not explain."""
    if not column.str.contains("[.,]").any():
        return set()
    point, comma = (_matches(column, _PATTERNS[mark]) for mark in ".,")
    return {mark for mark, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()}


def parse_numbers(column: pandas.Series, mark: str | None) -> np.ndarray:
    """With no `mark`, a cell such as 1,234 that reads differently under each is an error."""
    if mark is None and (unclear := _matches(column, rf"{_SIGN}[1-9]\d{{0,2}}[.,]\d{{3}}")).any():
        advice = "Say which mark is the decimal one with decimal= (--decimal)."
        raise cell_error(column, unclear, "{cell} could be a decimal, or thousands. " + advice)
    mark = mark or "."
    if (wrong := ~_matches(column, _PATTERNS[mark])).any():
        raise cell_error(
            column, wrong, f"{{cell}} is not a plain number with {mark!r} as its decimal mark. Correct it."
        )
    digits = column.str.replace(f"[{',' if mark == '.' else '.'}]|{_SPACE}", "", regex=True)
    digits = digits.str.replace(",", ".", regex=False).str.replace("\u2212", "-", regex=False)
    return digits.astype("float64[pyarrow]").to_numpy(np.float64)
