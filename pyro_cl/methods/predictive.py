"""The posterior predictive of a network."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..distributions.joint import Factor, Joint
from ..effects.calls import rows_per_chunk
from ..effects.particles import Particles
from ..effects.posterior import Posterior
from ..models.net import BayesianNet
from ..models.network import LIKELIHOOD
from ..models.prediction import average
from .method import Predictor

__all__ = ["mean_branches", "posterior_predictor", "predictive_branches"]

_DRAWS_TOGETHER, _DRAWS_PER_GATE = 25, 10
_MOST_ACTIVATIONS = 6_000_000
"""Of one layer, for the draws that go through it together. More would leave the processor's cache."""


def predictive_branches(joint: Joint, draws: int, together: int) -> Iterator[tuple[float, Joint, int]]:
    """Joints without gates, the weight of each of their draws, and how many to make.

    Gates are drawn as in training, because a network that was fitted on blends of its components
    was never fitted on any one of them.
    """
    if not joint.is_exact:
        rounds = math.ceil(draws / together)
        for i in range(rounds):
            yield 1 / draws, joint.collapse(), len(range(i, draws, rounds))
        return
    for weight, branch in joint.branches():
        count = math.ceil(draws * float(weight))
        for start in range(0, count, together):
            yield float(weight) / count, branch, min(together, count - start)


def mean_branches(joint: Joint) -> list[tuple[float, dict[str, Tensor]]]:
    """Weighted mean networks: one for each component under an exact gate, and otherwise one in all."""
    return [
        (float(weight), branch.means()) for weight, branch in (joint.branches() if joint.is_exact else [(1.0, joint)])
    ]


def posterior_predictor(
    model: BayesianNet,
    posterior: Posterior,
    values: Mapping[str, Tensor],
    head: int,
    draws: int,
    share: float | None = None,
) -> Predictor:
    """Averages the likelihood over draws from `posterior`. A head that it lacks draws from its prior.

    With `share`, the draws have only that share of the variance.
    """
    means = posterior.joint.over(model.bayesian()).means()
    model = model.bind(model.initial_values({**values, **means}))
    sites = {name: model.site(name, model.values[name]) for name in model.bayesian(head)}
    unseen = [Factor({n: site.shape}, model.prior(n)) for n, site in sites.items() if n not in posterior]
    joint = Joint(posterior.joint.over(sites).factors + unseen)
    joint = joint.narrowed(share) if share else joint
    noise_names = [name for name in sites if name.startswith(LIKELIHOOD)]
    particles = Particles(training=False)
    widest = max(site.shape[:1].numel() for site in sites.values())
    together = _DRAWS_TOGETHER if joint.is_exact else _DRAWS_PER_GATE
    most_rows = max(128, _MOST_ACTIVATIONS // (together * widest))

    def likelihoods(x: Tensor) -> Iterator[tuple[float, Distribution]]:
        x = model.network.inputs(x, model.values[next(iter(sites))])
        for weight, branch, count in predictive_branches(joint, draws, together):
            # A likelihood's own weights are drawn once for all chunks of rows.
            own = branch.over(noise_names).sample(count)
            chunks = [outputs(branch, count, chunk) for chunk in x.split(min(most_rows, rows_per_chunk(x[0])))]
            for i, output in enumerate(torch.cat(chunks, 1)):
                yield (weight, model.network.distribution(model.values | {n: w[i] for n, w in own.items()}, output))

    def outputs(branch: Joint, count: int, x: Tensor) -> Tensor:
        def run(weights: dict[str, Tensor]) -> tuple[Tensor]:
            return (model.network.outputs(model.values | weights, x, head),)

        return particles.map(run, branch, sites, count)[0]

    return lambda x: average(likelihoods(x))
