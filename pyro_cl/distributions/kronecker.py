"""A Gaussian over a layer's weights that is mean-field in a Kronecker basis."""

import math
from collections.abc import Sequence

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, constraints, kl_divergence, register_kl

from .diagonal import DiagonalNormal, diagonal_kl
from .marginal import Coordinates, marginal
from .precision import Precision, as_matrix, from_matrix, rotate, unrotate

__all__ = ["KroneckerNormal"]


class KroneckerNormal(dist.TorchDistribution):
    """W = Qg (loc + scale * noise) Qa^T, over the flat weight and then the bias, which is W's last column.

    Args:
        loc, scale: in the rotated basis.
        rows, columns: the orthogonal matrices Qg and Qa. `None` stands for the identity.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self, loc: Tensor, scale: Tensor, rows: Tensor | None = None, columns: Tensor | None = None, bias: bool = False
    ) -> None:
        self.rotated = DiagonalNormal(loc, scale)
        self.rows, self.columns, self.bias = rows, columns, bias
        outputs, inputs = loc.shape
        self.shapes = [torch.Size([outputs, inputs - 1]), torch.Size([outputs])] if bias else [loc.shape]
        super().__init__(event_shape=torch.Size([loc.numel()]), validate_args=False)

    def flatten(self, matrix: Tensor) -> Tensor:
        return torch.cat([part.flatten(matrix.dim() - 2) for part in from_matrix(matrix, self.shapes)], -1)

    def unflatten(self, value: Tensor) -> Tensor:
        parts = zip(value.split([shape.numel() for shape in self.shapes], -1), self.shapes, strict=True)
        return as_matrix([part.unflatten(-1, shape) for part, shape in parts], value.dim() - 1)

    def from_basis(self, rotated: Tensor) -> Tensor:
        return self.flatten(unrotate(rotated, self.rows, self.columns))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.from_basis(self.rotated.rsample(torch.Size(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.rotated.log_prob(rotate(self.unflatten(value), self.rows, self.columns)).sum((-2, -1))

    def entropy(self) -> Tensor:
        return self.rotated.entropy().sum()

    @property
    def mean(self) -> Tensor:
        return self.from_basis(self.rotated.mean)

    @property
    def variance(self) -> Tensor:
        return self.flatten(self.variance_in_basis(None, None))

    def variance_in_basis(self, rows: Tensor | None, columns: Tensor | None) -> Tensor:
        return Precision((), self.rotated.variance, self.rows, self.columns).in_basis(rows, columns)

    def icdf(self, value: Tensor) -> Tensor:
        """Each coordinate's own quantile."""
        return Normal(self.mean, self.stddev).icdf(value)

    def __repr__(self) -> str:
        return f"KroneckerNormal({' x '.join(map(str, self.rotated.loc.shape))})"


@register_kl(KroneckerNormal, KroneckerNormal)
def _(q: KroneckerNormal, p: KroneckerNormal) -> Tensor:
    if q.shapes != p.shapes:
        raise NotImplementedError
    if q.rows is p.rows and q.columns is p.columns:
        return diagonal_kl(q.rotated, p.rotated)
    # The trace and the quadratic form need only q's marginals in p's basis. The determinant is q's own.
    loc = rotate(unrotate(q.rotated.loc, q.rows, q.columns), p.rows, p.columns)
    marginals = Normal(loc, q.variance_in_basis(p.rows, p.columns).sqrt(), validate_args=False)
    return kl_divergence(marginals, p.rotated).sum() + (marginals.entropy() - q.rotated.entropy()).sum()


class _Weight(Coordinates):
    """The weight without its bias: log p(W) = log p(W, b) - log p(b | W), taken at the conditional's mean."""

    whole: KroneckerNormal

    def log_prob(self, value: Tensor) -> Tensor:
        whole = self.whole
        last = whole.columns[-1] if whole.columns is not None else torch.eye(whole.shapes[0][1] + 1)[-1].to(value)
        padded = torch.cat([value, value.new_zeros(*value.shape[:-1], *whole.shapes[1])], -1)
        offset = rotate(whole.unflatten(padded), whole.rows, whole.columns) - whole.rotated.loc
        precision = whole.rotated.variance.reciprocal()
        bias_precision = precision @ last.square()
        shift = (precision * offset) @ last / bias_precision
        joint = whole.rotated.log_prob(whole.rotated.loc + offset - shift[..., None] * last).sum((-2, -1))
        return joint - (bias_precision / (2 * math.pi)).log().sum() / 2

    def icdf(self, value: Tensor) -> Tensor:
        return Normal(self.mean, self.stddev).icdf(value)


@marginal.register
def _(distribution: KroneckerNormal, index: Tensor) -> Distribution:
    weights = distribution.shapes[0].numel()
    if distribution.bias and torch.equal(index, torch.arange(weights)):
        return _Weight(distribution, index)
    if distribution.bias and torch.equal(index, torch.arange(weights, distribution.event_shape[0])):
        scale = distribution.variance_in_basis(distribution.rows, None)[:, -1:].sqrt()
        loc = unrotate(distribution.rotated.loc, None, distribution.columns)[:, -1:]
        return KroneckerNormal(loc, scale, distribution.rows)
    return Coordinates(distribution, index)
