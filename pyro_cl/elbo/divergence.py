"""The KL from a guide to a model's priors, group by group."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..distributions.closed_form import closed_divergence
from ..distributions.joint import Factor, Joint
from ..distributions.sampled import sampled_divergence
from ..distributions.unconstrained import unconstrained
from ..effects.member import Member
from ..effects.plates import Message
from ..effects.site import HINT
from ..effects.substitution import Substitution

__all__ = ["divergences"]

_MOST_SEARCHED = 5_000
"""The variational bound costs K times the matched one, so networks and larger guides do without it
where the counts match. A guide starts from its prior, so their components are in the same order."""


def divergences(
    q: Joint, run: Substitution, in_run: set[str], *, closed: bool, particles: int, balanced: bool
) -> Iterator[tuple[list[str], Tensor, bool]]:
    """For each independent part: its sites, its KL without the priors of `in_run`, and whether that is sampled."""
    p = _prior(q, run, in_run)
    q = q.over(set(p.names) | in_run)
    size = sum(shape.numel() for factor in q.factors for shape in factor.shapes.values())
    search = size <= _MOST_SEARCHED and not any(HINT in msg["infer"] for msg in run.latents.values())
    for groups, prior in _parts(q, p):
        part = Joint(factor for group in groups for factor in group.factors)
        weights = [_weight(run.latents[name]) for name in part.names if name in run.latents]
        is_uneven = any(isinstance(weight, Tensor) and weight.dim() for weight in weights)
        term = None
        if closed and len(groups) == 1:
            try:
                term = closed_divergence(part, prior, search, is_uneven)
            except NotImplementedError:
                term = None
        is_sampled = term is None or not in_run.isdisjoint(part.names)
        if term is None:
            term = sampled_divergence(part, prior, particles, balanced)
        yield part.names, _weigh(term, part.names, run, weights, is_uneven), is_sampled


def _prior(q: Joint, run: Substitution, in_run: set[str]) -> Joint:
    factors, offers = [], {}
    for name, msg in run.latents.items():
        prior, site = msg["fn"], run.sites[name]
        if isinstance(prior, Member):
            offers[id(prior.offer)] = prior.offer
        elif name not in in_run:
            factors.append(Factor({name: site.shape}, unconstrained(prior, site.shape)))
    for offer in offers.values():
        own = {n for n in q.names if n not in run.latents or getattr(run.latents[n]["fn"], "offer", None) is offer}
        factors += offer.joint.over(own).factors
    return Joint(factors)


def _parts(q: Joint, p: Joint) -> list[tuple[list[Joint], Joint]]:
    """The groups of `q`, merged where a group of `p` spans several, each with its prior."""
    groups = q.groups()
    part_of = {name: i for i, group in enumerate(groups) for name in group.names}
    for group in p.groups():
        spanned = {part_of[name] for name in group.names}
        if len(spanned) > 1:
            part_of = {name: min(spanned) if i in spanned else i for name, i in part_of.items()}
    parts: dict[int, tuple[list[Joint], Joint]] = {i: ([], Joint([])) for i in part_of.values()}
    for group in groups:
        parts[part_of[group.names[0]]][0].append(group)
    for factor in p.factors:
        parts[part_of[next(iter(factor.shapes))]][1].factors.append(factor)
    return list(parts.values())


def _weigh(term: Tensor, names: list[str], run: Substitution, weights: list[Any], is_uneven: bool) -> Tensor:
    """Apply the model's `scale` and `mask`, and sum."""
    if not is_uneven:
        if all(abs(weight - weights[0]) <= 1e-6 * abs(weight) for weight in weights[1:]):
            return term.sum() if not weights or _is_one(weights[0]) else weights[0] * term.sum()
    elif len(names) == 1 and names[0] not in run.subsamples:
        batch = run.sites[names[0]].shape[: run.sites[names[0]].batch_dims]
        if term.shape[: len(batch)] == batch:
            return (term.reshape(*batch, -1).sum(-1) * weights[0]).sum()
    raise ValueError(
        f"The model scales or masks {', '.join(names)} unevenly, and the guide or a subsample ties those numbers "
        "together, so their KL cannot be split. Use MeanField, or a Mixture with gate='weight'."
    )


def _is_one(weight: Any) -> bool:
    return not isinstance(weight, Tensor) and weight == 1


def _weight(msg: Message) -> Any:
    # A subsampled plate scales its sites up, but this KL already covers the whole site.
    weight = msg["scale"]
    for frame in msg["cond_indep_stack"]:
        if frame.vectorized and frame.full_size != frame.size:
            weight = weight * frame.size / frame.full_size
    return weight if msg["mask"] is None else weight * msg["mask"]
