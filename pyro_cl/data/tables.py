"""Turning a DataFrame's columns into numbers, categories and labels."""

from collections.abc import Collection, Sequence

import numpy as np
import pandas
import torch
from torch import Tensor

from ..settings import check_choice
from .numerals import cell_error, decimal_marks, is_missing, looks_numeric, parse_numbers
from .schema import Schema, column_key

__all__ = ["Table"]

MOST_CATEGORIES = 1000


class Table:
    """A frame whose columns are found by name, in any case.

    Args:
        decimal: "." or ",", for text in which the numbers do not show which is the decimal mark.
    """

    def __init__(self, frame: pandas.DataFrame, decimal: str | None = None) -> None:
        check_choice("decimal", decimal, ".,")
        if frame.empty:
            raise ValueError("The table has no rows below its header.")
        self.frame, self.decimal = frame, decimal
        self.names: dict[str, object] = {}
        self._marks: set[str] | None = None
        for name in frame.columns:
            if column_key(name) in self.names:
                raise ValueError(f"The table has two columns called {str(name)!r}. Rename one.")
            self.names[column_key(name)] = name

    def __contains__(self, name: object) -> bool:
        return column_key(name) in self.names

    def _own_name(self, name: object) -> object:
        if name not in self:
            known = ", ".join(str(name) for name in list(self.names.values())[:30])
            raise ValueError(f"The table has no column {str(name)!r}. It has: {known}.")
        return self.names[column_key(name)]

    def column(self, name: object) -> pandas.Series:
        """A column with no empty cell, as numbers if the frame holds it so and otherwise as text."""
        column = self.frame[self._own_name(name)]
        is_empty = column.isna().to_numpy()
        if not pandas.api.types.is_numeric_dtype(column) or pandas.api.types.is_bool_dtype(column):
            column = column.astype("string[pyarrow]").fillna("").str.strip()
            is_empty = (column == "").to_numpy(bool)
        if is_empty.any():
            raise cell_error(column, is_empty, "the cell is empty. Fill it in, or remove the row.")
        return column

    def values(self, name: object) -> np.ndarray:
        """A column as numbers if most of it is, and otherwise as text."""
        column = self.column(name)
        if isinstance(self.frame[self._own_name(name)].dtype, pandas.CategoricalDtype):
            return column.to_numpy(str)
        is_text = not pandas.api.types.is_numeric_dtype(column) and not looks_numeric(column)
        return column.to_numpy(str) if is_text else self._numbers(column)

    def labels(self, name: object, regression: bool | None) -> np.ndarray:
        """Like `values`, but classes such as 01 and 1.10 keep their spelling, and no word for missing is a class."""
        column = self.column(name)
        if pandas.api.types.is_numeric_dtype(column):
            return self.values(name)
        if (missing := is_missing(column)).any():
            raise cell_error(column, missing, "{cell} means that the label is missing. Fill it in, or remove the row.")
        is_code = column.str.fullmatch(r"0\d+").any() or (
            regression is False and not column.str.fullmatch(r"-?\d+([.,]0+)?").all()
        )
        return column.to_numpy(str) if is_code and not regression else self.values(name)

    def _numbers(self, column: pandas.Series) -> np.ndarray:
        is_text = not pandas.api.types.is_numeric_dtype(column)
        numbers = parse_numbers(column, self._mark(column)) if is_text else column.to_numpy(np.float64)
        if (wrong := ~np.isfinite(numbers)).any():
            raise cell_error(column, wrong, "{cell} is not a finite number. Correct it.")
        return numbers

    def _mark(self, column: pandas.Series) -> str | None:
        if self.decimal or not column.str.contains("[.,]").any():
            return self.decimal or "."
        if marks := decimal_marks(column):
            return max(marks)  # With both, the cells that have the other are reported.
        if self._marks is None:
            texts = (
                self.frame[name].astype("string[pyarrow]").fillna("")
                for name in self.frame.select_dtypes(exclude="number")
            )
            self._marks = {mark for text in texts if looks_numeric(text) for mark in decimal_marks(text)}
        if len(self._marks) == 1:
            return next(iter(self._marks))
        # Only where a comma would have needed quotes is 1.234 surely a decimal.
        return "." if self.frame.attrs.get("delimiter", ",") == "," and not column.str.contains(",").any() else None

    def features(self, left_out: Collection[object] = ()) -> tuple[Tensor, Schema]:
        """Raw inputs from all other columns, and their schema."""
        skipped = {column_key(self._own_name(name)) for name in left_out}
        columns, categories = {}, {}
        for name in (str(name) for key, name in self.names.items() if key not in skipped):
            values = self.values(name)
            if values.dtype.kind == "U":
                declared = getattr(self.frame[self._own_name(name)].dtype, "categories", pandas.Index([]))
                values = np.concatenate([values, declared.astype(str).to_numpy(str)])
                codes, kinds = pandas.factorize(np.char.lower(values))
                if len(kinds) > min(MOST_CATEGORIES, max(10, len(values) // 2)):
                    raise ValueError(
                        f"Column {name!r} is text with {len(kinds):,} different values, too many for categories. "
                        "Leave it out with ignore= (--ignore)."
                    )
                categories[name] = tuple(values[np.unique(codes, return_index=True)[1]].tolist())
                values = codes[: len(self.frame)]
            columns[name] = values
        if not columns:
            raise ValueError("The table has no columns left to use as features.")
        return _stack(list(columns.values())), Schema(tuple(columns), categories, "each")

    def read(self, schema: Schema) -> Tensor:
        """Raw inputs for `schema`. Other columns are ignored."""
        return _stack(
            [
                self.codes(name, schema.categories[name])
                if name in schema.categories
                else self._numbers(self.column(name))
                for name in schema.columns
            ]
        )

    def codes(self, name: str, known: Sequence[str]) -> np.ndarray:
        column = self.column(name).astype("string[pyarrow]")
        codes = pandas.Index([value.lower() for value in known]).get_indexer(column.str.lower())
        if (codes < 0).any():
            listed = ", ".join(known[:10]).replace("{", "{{").replace("}", "}}")
            advice = "A pandas Categorical in the first task can declare values that come later."
            raise cell_error(column, codes < 0, f"{{cell}} is not one of the known values: {listed}. {advice}")
        return codes


def _stack(columns: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(columns, 1).astype(np.float64, copy=False))
