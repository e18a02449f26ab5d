"""Incremental moment matching (Lee et al. 2017)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..distributions.precision import Precision, as_matrix, from_matrix
from ..effects.posterior import Fit, Posterior
from ..guides.family import Block
from ..guides.kronecker import Kronecker
from ..guides.mean_field import MeanField
from ..models.likelihoods import Categorical
from ..models.net import BayesianNet
from ..models.network import Weights
from ..settings import as_plain, check_choice, check_number
from .episode import Episode
from .finetune import TransferMethod
from .fisher import STRUCTURES, task_precisions
from .lwf import LwF, distillation
from .merging import merged_mean, merged_mode, merged_variance, summed_precision
from .method import Predictor
from .point import ensemble_predictor
from .state import State
from .training_layers import layer_order

__all__ = ["IMM"]


@dataclass(frozen=True)
class IMM(TransferMethod):
    """Trains a network for each task, and predicts with one that merges them all.

    `merge`, `alpha`, `heads` and `damping` can be changed afterwards with `learner.retuned(...)`.

    Args:
        merge: "mode" weighs each network's weights by their Fisher. "mean" averages them.
        alpha: each task's share, or the newest task's alone with the rest equal. By default all are equal.
        transfer: weight-transfer: start each network from the reference, not from new weights.
        reference: what the transfers hold on to: the "last" network, or the "merged" one (appendix D.2).
        distil: lambda of an LwF term in each network's training (appendix D.3).
        heads: how mode-IMM merges a head that older networks only had fitted to their fixed features (appendix
            D.3): by a "rescaled" mean, by a plain "mean", or "naive", which takes the newer networks' head.
        precision: "diagonal" or "kronecker".
        damping: added to each Fisher.
        smoothing: as for `VCL`.
    """

    merge: str = "mode"
    alpha: float | Sequence[float] | None = None
    transfer: bool = True
    reference: str = "last"
    distil: float = 0.0
    heads: str = "rescaled"
    precision: str = "diagonal"
    damping: float = 1e-8
    smoothing: float = 0.0

    retunable: ClassVar[tuple[str, ...]] = ("merge", "alpha", "heads", "damping")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("merge", self.merge, ["mode", "mean"])
        check_choice("reference", self.reference, ["last", "merged"])
        check_choice("heads", self.heads, ["rescaled", "mean", "naive"])
        check_choice("precision", self.precision, STRUCTURES)
        check_number("distil", self.distil, zero=True)
        check_number("damping", self.damping)
        check_number("smoothing", self.smoothing, zero=True, below=1)
        alpha = as_plain(self.alpha)
        if isinstance(alpha, list):
            for share in alpha:
                check_number("each alpha", share, zero=True)
            if not any(alpha):
                raise ValueError("At least one alpha must be above 0.")
        elif alpha is not None and not (isinstance(alpha, Real) and 0 <= float(alpha) <= 1):
            raise ValueError(f"alpha must be a number from 0 to 1, or one for each task, not {alpha!r}.")
        object.__setattr__(self, "alpha", tuple(alpha) if isinstance(alpha, list) else alpha)

    def check(self, model: Any, tasks: int | None) -> None:
        super().check(model, tasks)
        if isinstance(self.alpha, tuple) and tasks not in (None, len(self.alpha)):
            raise ValueError(f"There are {len(self.alpha)} alphas for {tasks} tasks. Give one for each task.")

    def alphas(self, tasks: int) -> list[float]:
        """The shares of the first `tasks` tasks, which add up to 1."""
        if isinstance(self.alpha, Sequence):
            if tasks > len(self.alpha):
                raise ValueError(f"There are {len(self.alpha)} alphas for {tasks} tasks. Give one for each task.")
            return _normalised(self.alpha[:tasks])
        if self.alpha is None or tasks == 1:
            return [1 / tasks] * tasks
        return [(1 - self.alpha) / (tasks - 1)] * (tasks - 1) + [self.alpha]

    def defaults(self, model: Any, episode: Episode) -> dict[str, Any]:
        defaults = super().defaults(model, episode)
        if not isinstance(model.network.likelihood, Categorical):
            return defaults
        # Noisy SGD and drop-transfer leave the loss flat between the networks, which is what a merge needs.
        defaults |= {"epochs": self.epochs_for(episode, 10, 300, 64), "batch_size": 64, "l2": 1e-4, "drop": 0.5}
        return defaults | ({} if self.optimizer == "adam" else {"optimizer": "sgd", "lr": 0.1})

    def init(self, model: Any) -> State:
        return super().init(model) | {"networks": [], "new heads": []}

    def update(self, model: Any, state: State, episode: Episode) -> State:
        networks, new_heads = state["networks"], state["new heads"]
        self.alphas(len(networks) + 1)
        heads = {network["head"] for network in networks}
        start = model.initial_values(self.weights(model, state) if self.reference == "merged" else state["weights"])
        own = [name for name in model.trainable(episode.head) if model.network.head_of(name) is not None]
        is_new_head = bool(networks and own and episode.head not in heads)
        if is_new_head:  # The older networks need a head for this task too: one fitted to their features.
            fitted = self.train(model, self.weights(model, state), episode, names=own)
            head = {name: fitted[name] for name in own}
            networks, start = ([network | {"weights": network["weights"] | head} for network in networks], start | head)
            heads.add(episode.head)
        reference = self.trained_part(model, start, heads)
        if networks and not self.transfer:
            fresh = model.initial_values()
            start = start | {name: fresh[name].to(episode.device) for name in model.trainable(episode.head)}
        teaching = distillation(model, networks, self.distil, LwF().temperature) if self.distil else None
        weights = self.train_near(model, start, reference, episode, teaching)
        if is_new_head:
            share = _rescaling(model, networks[-1]["weights"], weights, episode)
            new_heads = [*new_heads, {"names": own, "from": len(networks), "share": share}]
        fishers = [
            vars(precision) for precision in task_precisions(model, weights, episode, self.precision, self.smoothing)
        ]
        network = {"weights": weights, "head": episode.head, "size": episode.size, "fishers": fishers}
        return {"weights": weights, "networks": [*networks, network], "new heads": new_heads}

    def weights(self, model: BayesianNet, state: State) -> Weights:
        merged = dict(state["weights"])
        for alphas, means, fishers, is_averaged in self._blocks(state):
            if is_averaged:
                matrix = merged_mean(alphas, means)
            else:
                matrix = merged_mode(alphas, means, [f.with_values(f.values + self.damping) for f in fishers])
            names = fishers[0].names
            merged |= zip(names, from_matrix(matrix, [merged[name].shape for name in names]), strict=True)
        return merged

    def _blocks(self, state: State) -> Iterator[tuple[list[float], list[Tensor], list[Precision], bool]]:
        """For each trained block: the networks' shares, weights and Fishers, and whether a mean merges it."""
        networks = state["networks"]
        fishers = [{tuple(fields["names"]): Precision(**fields) for fields in net["fishers"]} for net in networks]
        for names, some in {names: fisher for own in fishers for names, fisher in own.items()}.items():
            alphas, is_averaged = self.alphas(len(networks)), self.merge == "mean"
            for head in state["new heads"]:
                if names[0] in head["names"] and self.merge == "mode" and self.heads != "naive":
                    factor = head["share"] if self.heads == "rescaled" else 1.0
                    alphas = _normalised([a * (factor if k >= head["from"] else 1.0) for k, a in enumerate(alphas)])
                    is_averaged = True
            unused = Precision(names, torch.zeros_like(some.values))
            yield (
                alphas,
                [some.matrix(net["weights"]) for net in networks],
                [f.get(names, unused) for f in fishers],
                is_averaged,
            )

    def posterior(self, model: Any, state: State) -> Posterior:
        """The merged Gaussian. Each network's precision is its task's size x its Fisher + the prior's."""
        weights, fits = self.weights(model, state), []
        bound, bayesian = model.bind(weights), set(model.bayesian())
        for alphas, means, fishers, is_averaged in self._blocks(state):
            names = fishers[0].names
            if not bayesian.issuperset(names):
                continue
            prior = Precision(names, as_matrix([bound.prior(name).precision for name in names]))
            sizes = [network["size"] for network in state["networks"]]
            each = [
                f.with_values(n * f.values + prior.in_basis(f.rows, f.columns))
                for n, f in zip(sizes, fishers, strict=True)
            ]
            if is_averaged:
                variances = [p.with_values(p.values.reciprocal()).in_basis(None, None) for p in each]
                precision = Precision(names, merged_variance(alphas, means, variances).reciprocal())
            else:
                precision = summed_precision(alphas, each)
            fits.append(_fit(bound, weights, precision, Kronecker() if self.precision == "kronecker" else MeanField()))
        return Posterior(fits)

    def tuned_predictor(self, model: Any, state: State, episode: Episode, draws: int) -> Predictor:
        return ensemble_predictor(model, [self.train(model, self.weights(model, state), episode)], episode.head)


def _normalised(shares: Sequence[float]) -> list[float]:
    """Tasks whose shares are all 0 so far count equally."""
    return [share / sum(shares) if any(shares) else 1 / len(shares) for share in shares]


def _rescaling(model: BayesianNet, old: Weights, new: Weights, episode: Episode) -> float:
    """|w1| / (|w1| + |w2|), from the mean absolute weights of the layer before the head."""
    layers = layer_order(model, new, episode.examples.batch(slice(2))[0], episode.head)
    body = [name for layer in layers for name in layer if model.network.head_of(name) is None and new[name].dim() > 1]
    if not body:
        return 0.5
    first, second = (float(weights[body[-1]].abs().mean()) for weights in (old, new))
    return first / (first + second)


def _fit(model: BayesianNet, weights: Weights, precision: Precision, family: Any) -> Fit:
    sites = tuple(model.site(name, weights[name]) for name in precision.names)
    loc = weights[sites[0].name] if len(sites) == 1 else torch.cat([weights[site.name].flatten() for site in sites])
    module = family.build(Block(sites, loc, torch.ones_like(loc), torch.ones_like(loc)))
    module.set_precision(precision)
    return Fit(sites, family, module.requires_grad_(False))
