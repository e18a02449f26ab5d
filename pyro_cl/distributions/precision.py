"""A precision matrix that is diagonal in a Kronecker basis (George et al. 2018; Ritter et al. 2018)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

__all__ = ["Precision", "as_matrix", "from_matrix", "rotate", "unrotate"]

_DUST = 1e-12


def as_matrix(parts: Sequence[Tensor], lead: int = 0) -> Tensor:
    """A layer's weight as a matrix with a row for each output, and its bias as a last column."""
    columns = [
        part.reshape(*part.shape[: lead + 1], -1) if part.dim() > lead else part[..., None, None] for part in parts
    ]
    return columns[0] if len(columns) == 1 else torch.cat(columns, -1)


def from_matrix(matrix: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Undo `as_matrix`."""
    parts = matrix.split([shape[1:].numel() for shape in shapes], -1)
    return [part.reshape((*matrix.shape[:-2], *shape)) for part, shape in zip(parts, shapes, strict=True)]


def rotate(matrix: Tensor, rows: Tensor | None, columns: Tensor | None) -> Tensor:
    """`matrix` in the basis. `None` stands for the identity."""
    matrix = matrix if columns is None else matrix @ columns
    return matrix if rows is None else rows.T @ matrix


def unrotate(matrix: Tensor, rows: Tensor | None, columns: Tensor | None) -> Tensor:
    return rotate(matrix, None if rows is None else rows.T, None if columns is None else columns.T)


@dataclass(frozen=True, eq=False)
class Precision:
    """The precision of one layer or parameter. With no bases it is diagonal. `vars` gives it as plain data.

    Attributes:
        names: the weight, then its bias if that is covered too.
        values: the eigenvalues, laid out as by `as_matrix`.
        rows, columns: the eigenvectors on the outputs' side and on the inputs'.
        row_moment, column_moment: the gradients' second moments so far, which the bases come from.
    """

    names: tuple[str, ...]
    values: Tensor
    rows: Tensor | None = None
    columns: Tensor | None = None
    row_moment: Tensor | None = None
    column_moment: Tensor | None = None

    def matrix(self, weights: Mapping[str, Tensor]) -> Tensor:
        return as_matrix([weights[name] for name in self.names])

    def with_values(self, values: Tensor) -> "Precision":
        return replace(self, values=values)

    def quadratic(self, offset: Tensor) -> Tensor:
        """offset^T P offset"""
        rotated = rotate(offset, self.rows, self.columns)
        return (rotated * self.values).flatten().dot(rotated.flatten())

    def times(self, matrix: Tensor) -> Tensor:
        return unrotate(rotate(matrix, self.rows, self.columns) * self.values, self.rows, self.columns)

    def solve(self, matrix: Tensor) -> Tensor:
        return unrotate(rotate(matrix, self.rows, self.columns) / self.values, self.rows, self.columns)

    def in_basis(self, rows: Tensor | None, columns: Tensor | None) -> Tensor:
        """The diagonal of P in another basis."""
        return rotate(self.values, _squared_overlap(self.rows, rows), _squared_overlap(self.columns, columns))

    def rebased(self, row_moment: Tensor | None, column_moment: Tensor | None) -> "Precision":
        """P projected into the eigenbasis of the moments so far plus these."""
        moments = [
            new if old is None else old if new is None else old + new
            for old, new in ((self.row_moment, row_moment), (self.column_moment, column_moment))
        ]
        rows, columns = (None if moment is None else _eigenvectors(moment) for moment in moments)
        return Precision(self.names, self.in_basis(rows, columns), rows, columns, *moments)


def _squared_overlap(old: Tensor | None, new: Tensor | None) -> Tensor | None:
    if old is new:
        return None
    if old is None or new is None:
        return (new if old is None else old.T).square()  # type: ignore[union-attr]
    return (old.T @ new).square()


def _eigenvectors(moment: Tensor) -> Tensor:
    # In float32 the solver can fail on the many zero eigenvalues of dead units and constant pixels.
    vectors = torch.linalg.eigh(moment.double()).eigenvectors
    # It leaves dust where those have 0. Products of that dust are denormal, and several times as slow.
    return vectors.masked_fill(vectors.abs() < _DUST, 0.0).to(moment.dtype).contiguous()
