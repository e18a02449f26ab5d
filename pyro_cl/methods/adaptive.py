"""A mixture whose number of components adapts to the tasks.

A tenth of each task is held out. One more component is fitted, from the heaviest one's prior, and is kept if
it raises the held-out likelihood by more than a standard error. The weights are then the average, over tasks,
of those that stacking (Yao et al. 2018) gives, and a component is dropped once its weight falls below 2%.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..data.examples import Examples
from ..effects.posterior import Fit, Posterior
from ..guides.mixture import Gated
from ..guides.natural import components_of
from ..models.net import BayesianNet
from .episode import Episode
from .state import State
from .variational import VariationalMethod

__all__ = ["adaptive_update"]

_HELD_OUT, _LEAST_WEIGHT, _DRAWS, _STACKING_STEPS = 0.1, 0.02, 10, 100

Member = tuple[Posterior, int]
"""A mixture and the number of one of its components."""


def adaptive_update(method: VariationalMethod, most: int, model: BayesianNet, state: State, episode: Episode) -> State:
    if episode.size < 20:
        raise ValueError(f"most_components holds a tenth of each task out, and {episode.size} examples are too few.")
    held, episode = episode.holding_out(round(_HELD_OUT * episode.size))
    prior = state["posterior"]

    def fit(start: State) -> State:
        family = start["posterior"].fits[0].family if start["posterior"] else method.family
        return replace(method, family=family).update(model, start, episode)

    fitted = fit(state)
    members = [(fitted["posterior"], k) for k in range(len(_weights(fitted["posterior"])))]
    old = _weights(prior if prior else fitted["posterior"])
    scores = [_scores(method, model, fitted, member, held, episode.head) for member in members]
    if len(members) < most:
        heaviest = int(old.argmax())
        if prior:
            extra = fit(state | {"posterior": _mixed([(prior, heaviest)], old[:1])})
        else:
            fresh = {name: weight.to(episode.device) for name, weight in model.initial_values().items()}
            extra = replace(method, family=replace(method.family, components=1)).update(
                model, state | {"weights": fresh}, episode
            )
        more = [*scores, _scores(method, model, fitted, (extra["posterior"], 0), held, episode.head)]
        gain = _stack(more)[1] - _stack(scores)[1]
        if gain.mean() > gain.std() / len(gain) ** 0.5:
            members, scores = [*members, (extra["posterior"], 0)], more
            old = torch.cat([old, old[heaviest, None] / 2]).index_copy(0, old.argmax()[None], old[heaviest, None] / 2)
    weights = old.lerp(_stack(scores)[0].to(old), 1 / (episode.number + 1))
    alive = weights >= min(_LEAST_WEIGHT, float(weights.max()))
    return fitted | {
        "posterior": _mixed([m for m, is_alive in zip(members, alive, strict=True) if is_alive], weights[alive])
    }


def _weights(posterior: Posterior) -> Tensor:
    assert posterior.joint.gate is not None
    return posterior.joint.gate.weights.detach()


def _mixed(members: Sequence[Member], weights: Tensor) -> Posterior:
    first, fits = members[0][0], []
    for fit in first.fits:
        family = replace(fit.family, components=len(members))
        same = [next(f for f in posterior.fits if f.sites[0].name == fit.sites[0].name) for posterior, _ in members]
        modules = [components_of(f.module)[k] for f, (_, k) in zip(same, members, strict=True)]
        fits.append(Fit(fit.sites, family, Gated(family, modules, weights.log()).requires_grad_(False)))
    return Posterior(fits, first.local)


@torch.no_grad()
def _scores(
    method: VariationalMethod, model: BayesianNet, state: State, member: Member, held: Examples, head: int
) -> Tensor:
    """One component's predictive log likelihood of each held-out row."""
    alone = state | {"posterior": _mixed([member], _weights(member[0])[:1])}
    return method.predictor(model, alone, head, _DRAWS)(held.x).log_prob(held.y).reshape(len(held), -1).sum(1)


def _stack(scores: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The weights that maximise the held-out likelihood, by expectation maximisation, and each row's log likelihood."""
    table = torch.stack(list(scores), 1)
    weights = torch.full_like(table[0], 1 / len(scores))
    for _ in range(_STACKING_STEPS):
        weights = (table + weights.log()).softmax(1).mean(0)
    return weights, (table + weights.log()).logsumexp(1)
