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
from ..effects.site import Site
from ..models.net import BayesianNet
from ..models.network import LIKELIHOOD
from ..models.prediction import average
from ..replay.replayed import LEAST_REPLAYED, Replayed
from .method import Predictor

__all__ = ["mean_branches", "posterior_predictor", "predictive_branches"]

_DRAWS_TOGETHER = 10
"""They share one draw of the gates, and go through a full chunk of rows at once."""
_MOST_ACTIVATIONS = 6_000_000
"""Of one layer, for the draws that go through it together. More would leave the processor's cache."""
_MOST_OUTPUTS = 25_000_000
"""Of all rows, for the draws that are held at once."""


def predictive_branches(joint: Joint, draws: int, most: int) -> Iterator[tuple[float, Joint, int]]:
    """Joints without gates, the weight of each of their draws, and how many to make, up to `most`.

    Gates are drawn as in training, because a network that was fitted on blends of its components
    was never fitted on any one of them.
    """
    if not joint.is_exact:
        rounds = math.ceil(draws / min(most, _DRAWS_TOGETHER))
        for i in range(rounds):
            yield 1 / draws, joint.collapse(), len(range(i, draws, rounds))
        return
    for weight, branch in joint.branches():
        count = math.ceil(draws * float(weight))
        for start in range(0, count, most):
            yield float(weight) / count, branch, min(most, count - start)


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
    outputs = _Outputs(model, sites, head)

    def likelihoods(x: Tensor) -> Iterator[tuple[float, Distribution]]:
        x = model.network.inputs(x, model.values[next(iter(sites))])
        each = len(x) * model.network.outputs(model.values, x[:2], head)[0].numel()
        for weight, branch, count in predictive_branches(joint, draws, max(1, _MOST_OUTPUTS // each)):
            # A likelihood's own weights are drawn once for all chunks of rows.
            own = branch.over(noise_names).sample(count)
            for i, output in enumerate(outputs(branch, count, x)):
                yield (weight, model.network.distribution(model.values | {n: w[i] for n, w in own.items()}, output))

    return lambda x: average(likelihoods(x))


class _Outputs:
    """A network's outputs at draws of its weights, in pieces that fit the processor's cache."""

    def __init__(self, model: BayesianNet, sites: Mapping[str, Site], head: int) -> None:
        self.model, self.sites, self.head = model, sites, head
        self.particles = Particles(training=False)
        self.widest = max(site.shape[:1].numel() for site in sites.values())
        self.draws_kernels = any(len(site.shape) > 2 for site in sites.values())  # Such draws share no work.

    def __call__(self, joint: Joint, count: int, x: Tensor) -> Tensor:
        """`count` draws from a joint without gates, stacked."""
        most_rows = min(rows_per_chunk(x[0]), max(128, _MOST_ACTIVATIONS // (_DRAWS_TOGETHER * self.widest)))
        chunks = x.tensor_split(math.ceil(len(x) / most_rows))
        together = 1 if self.draws_kernels else _DRAWS_TOGETHER * most_rows // len(chunks[0])
        rounds = math.ceil(count / together)
        # All chunks pass through one tensor, which counts its changes. A replay then works out what comes
        # before the first draw, such as a first layer's moments, only once for each chunk.
        with torch.inference_mode(False):
            rows = chunks[0].clone()

        def run(weights: dict[str, Tensor]) -> tuple[Tensor]:
            return (self.model.network.outputs(self.model.values | weights, rows, self.head),)

        def draws() -> dict[str, Tensor]:
            return {"outputs": self.particles.map(run, joint, self.sites, math.ceil(count / rounds))[0]}

        next_draws = Replayed(draws, [], self.model) if rounds * len(chunks) >= LEAST_REPLAYED else draws
        outputs = []
        for chunk in chunks:
            rows[: len(chunk)] = chunk
            outputs.append(torch.cat([next_draws()["outputs"] for _ in range(rounds)])[:count, : len(chunk)])
        return torch.cat(outputs, 1)
