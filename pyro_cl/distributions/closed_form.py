"""KL divergences, and bounds on them, that need no sampling.

Each function raises `NotImplementedError` where it has no closed form.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, LowRankMultivariateNormal, MultivariateNormal, Normal, kl_divergence

from .bound import matched_bound, variational_bound
from .diagonal import DiagonalNormal, diagonal_kl
from .gaussian import is_elementwise, value_shape, without_events
from .joint import Factor, Joint
from .kronecker import KroneckerNormal
from .precision import as_matrix
from .scale_mixture import ScaleMixture
from .unconstrained import LogGamma, unconstrained

__all__ = ["closed_divergence", "kl_bound"]

_GAUSSIANS = Normal, MultivariateNormal, LowRankMultivariateNormal


def kl_bound(q: Distribution, p: Distribution) -> Tensor:
    """KL(q || p) summed over all coordinates or, where either is a mixture, our tightest bound on it.

    >>> from pyro.distributions import Normal
    >>> float(kl_bound(Normal(1.0, 1.0), Normal(0.0, 1.0)))
    0.5
    """
    shapes = {"value": value_shape(q)}
    q, p = (unconstrained(d, shapes["value"]) for d in (q, p))
    return closed_divergence(Joint([Factor(shapes, q)]), Joint([Factor(shapes, p)]), search=True).sum()


def closed_divergence(q: Joint, p: Joint, search: bool, elementwise: bool = False) -> Tensor:
    """KL(q || p) for one group `q`, or its bound. Sites that `p` lacks contribute their negative entropy.

    With `search`, mixtures take the smaller of the matched bound and the variational one.
    With `elementwise`, independent coordinates are not summed, so that a mask can apply to them.
    """
    gates = [group.gate for group in p.groups() if group.gate]
    if q.gate is None and not gates:
        return _gateless(q, p, elementwise)
    if len(gates) > 1 or len(p.names) < len(q.names):
        raise NotImplementedError
    gate_shapes = {gate.batch_shape for gate in (q.gate, *gates) if gate}
    if len(gate_shapes) > 1:
        raise NotImplementedError
    (gate_shape,) = gate_shapes

    def between(a: int, b: int) -> Tensor:
        divergence = _gateless(q.component(a), p.component(b), bool(gate_shape))
        if gate_shape and divergence.shape[: len(gate_shape)] != gate_shape:
            raise NotImplementedError
        return divergence if divergence.shape == gate_shape else divergence.reshape(*gate_shape, -1).sum(-1)

    log_q = q.gate.log_weights if q.gate else torch.zeros_like(gates[0].logits[:1])
    count = len(log_q)
    # A prior with no gate counts as K equal components.
    log_p = gates[0].log_weights if gates else log_q.new_full((), -math.log(count))
    if not gates or (len(log_p) == count and not search):
        matched = _stacked(q, p, 1 + len(gate_shape))
        return matched_bound(
            log_q, log_p, torch.stack([between(k, k) for k in range(count)]) if matched is None else matched
        )
    table = torch.stack([torch.stack([between(a, b) for b in range(len(log_p))]) for a in range(count)])
    bound = variational_bound(log_q, log_p, table)
    if len(log_p) != count:
        return bound
    return torch.minimum(bound, matched_bound(log_q, log_p, table.diagonal().movedim(-1, 0)))


def _stacked(q: Joint, p: Joint, kept: int) -> Tensor | None:
    """The KLs between matched components all at once, if every one is a diagonal Gaussian."""
    priors, terms = {tuple(factor.shapes): factor for factor in p.factors}, []
    for factor in q.factors:
        prior = priors.get(tuple(factor.shapes))
        sides = [f and (f.mixture.stacked if f.mixture else f.distribution) for f in (factor, prior)]
        if not (factor.mixture and isinstance(sides[0], Normal) and isinstance(sides[1], Normal)):
            return None
        terms.append(diagonal_kl(sides[0], sides[1], kept))
    return sum(terms[1:], terms[0])


def _gateless(q: Joint, p: Joint, elementwise: bool) -> Tensor:
    terms = [_factor(f, [part for part in p.factors if part.shapes.keys() & f.shapes], elementwise) for f in q.factors]
    return terms[0] if len(terms) == 1 else torch.stack([term.sum() for term in terms]).sum()


def _factor(q: Factor, pieces: Sequence[Factor], elementwise: bool) -> Tensor:
    if any(piece.shapes.keys() - q.shapes.keys() for piece in pieces):
        raise NotImplementedError
    if len(pieces) == 1 and list(pieces[0].shapes) == list(q.shapes):
        sides = q.distribution, pieces[0].distribution
        if not elementwise and isinstance(sides[0], Normal) and isinstance(sides[1], Normal):
            return diagonal_kl(sides[0], sides[1])
        return _divergence(*sides)
    if isinstance(kronecker := q.distribution, KroneckerNormal) and kronecker.rows is kronecker.columns is None:
        normals = [piece.distribution for name in q.shapes for piece in pieces if name in piece.shapes]
        if len(normals) == len(q.shapes) and all(isinstance(normal, Normal) for normal in normals):
            loc, variance = as_matrix([n.mean for n in normals]), as_matrix([n.variance for n in normals])
            return diagonal_kl(kronecker.rotated, DiagonalNormal(loc, variance=variance))
    entropy = q.distribution.entropy()
    return -entropy.sum() + sum(_piece_cross_entropy(q, piece) for piece in pieces) if pieces else -entropy


def _piece_cross_entropy(q: Factor, piece: Factor) -> Tensor:
    if isinstance(piece.distribution, Normal) and len(piece.shapes) == 1:
        (name,) = piece.shapes
        mean, variance = (q.split(moment)[name] for moment in (q.distribution.mean, q.distribution.variance))
        return _normal_cross_entropy(mean, variance, piece.distribution).sum()
    part = q.over(piece.shapes).distribution
    return _divergence(part, piece.distribution).sum() + part.entropy().sum()


def _divergence(q: Distribution, p: Distribution) -> Tensor:
    q, shape = without_events(q), value_shape(p)
    if isinstance(q, Normal) and isinstance(p, ScaleMixture):
        return p.divergence_bound(q)
    if isinstance(q, Normal) and isinstance(p, MultivariateNormal | LowRankMultivariateNormal):
        scale = q.scale.reshape(shape).diag_embed()
        q = MultivariateNormal(q.loc.reshape(shape), scale_tril=scale, validate_args=False)
    if (q.batch_shape, q.event_shape) == (p.batch_shape, p.event_shape):
        try:
            return kl_divergence(q, p)
        except NotImplementedError:
            pass
    # Against these priors, a KL needs only q's entropy and its first two moments.
    if isinstance(p, Normal):
        cross_entropy = _normal_cross_entropy(q.mean, q.variance, p)
    elif isinstance(p, LogGamma) and isinstance(q, _GAUSSIANS):
        cross_entropy = -p.expected_log_prob(q.mean.reshape(shape), q.variance.reshape(shape))
    else:
        raise NotImplementedError
    if is_elementwise(q):
        return cross_entropy - q.entropy().reshape(shape)
    return cross_entropy.sum() - q.entropy().sum()


def _normal_cross_entropy(mean: Tensor, variance: Tensor, p: Normal) -> Tensor:
    return variance.reshape(p.batch_shape) / (2 * p.variance) - p.log_prob(mean.reshape(p.batch_shape))
