"""Writing CSV in which a user's text stays text."""

from typing import Any

import pandas

__all__ = ["csv_bytes"]


def csv_bytes(frame: pandas.DataFrame) -> bytes:
    """A spreadsheet would run a cell that starts like a formula, so such text gets a leading apostrophe."""

    def defused(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r")) else cell

    texts = {name: frame[name].map(defused) for name in frame.select_dtypes(exclude="number")}
    return frame.assign(**texts).rename(columns=defused).to_csv(index=False, lineterminator="\n").encode()
