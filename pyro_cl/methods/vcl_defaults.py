"""The settings that VCL resolves for a network's task. They were chosen on validation data."""

import math
from typing import Any, NamedTuple

import torch
from torch.distributions import Bernoulli, Categorical

from ..distributions.gaussian import without_events
from ..guides.kronecker import Kronecker
from ..models.net import BayesianNet
from .episode import Episode
from .point import likelihood_at
from .variational import VariationalMethod

__all__ = ["network_defaults"]


class _Hold(NamedTuple):
    """How firmly a task is held once it is learned."""

    curvature_weight: float
    smoothing: float
    lr: float
    kl_weight: float = 0.01
    learned_scale: float = 1.0


# Tasks that share all outputs must share the features too. A task that leaves outputs to later ones can be
# held far more firmly, and new classes in the same softmax press hardest on it.
_DIAGONAL = {
    "shared": _Hold(3.0, smoothing=0.02, lr=6e-3, learned_scale=10.0),
    "shared and small": _Hold(6.0, smoothing=0.25, lr=6e-3, learned_scale=10.0),
    "own head": _Hold(100.0, smoothing=0.3, lr=3e-3),
    "own classes": _Hold(100.0, smoothing=0.5, lr=3e-3),
    "regression": _Hold(20.0, smoothing=0.4, lr=2e-3, kl_weight=0.03, learned_scale=3.0),
}
_KRONECKER = {
    kind: _DIAGONAL[kind]._replace(curvature_weight=weight)
    for kind, weight in {"shared and small": 5.0, "own head": 3.0, "own classes": 60.0, "regression": 10.0}.items()
} | {"shared": _DIAGONAL["shared"]._replace(curvature_weight=0.6, smoothing=0.15, kl_weight=0.08)}


def network_defaults(method: VariationalMethod, model: BayesianNet, episode: Episode, variances: str) -> dict[str, Any]:
    is_kronecker = isinstance(method.base, Kronecker)
    hold = _hold(_KRONECKER if is_kronecker else _DIAGONAL, model, episode)
    defaults = {
        "epochs": method.epochs_for(episode, 12 if is_kronecker else 10, 300),
        "kl": "bound",
        "kl_weight": hold.kl_weight,
        "variances": variances,
        "lr": 1e-3 if variances == "learned" else hold.lr,
    }
    if variances == "learned":
        # Learned scales stay near their start, so this sets how hard the KL pulls for each example.
        defaults["init_scale"] = hold.learned_scale * math.sqrt(hold.kl_weight / episode.size)
    if variances == "natural" or is_kronecker:
        defaults |= {"curvature_weight": hold.curvature_weight, "smoothing": hold.smoothing}
    return defaults


def _hold(holds: dict[str, _Hold], model: BayesianNet, episode: Episode) -> _Hold:
    weights = {name: tensor.to(episode.device) for name, tensor in model.network.tensors().items()}
    with torch.no_grad():
        likelihood = without_events(likelihood_at(model, weights, episode.examples.batch(slice(2))[0], episode.head))
    if not isinstance(likelihood, Categorical | Bernoulli):
        # A first fit has far to go. Later ones must not leave the region where the curvature holds.
        return holds["regression"] if episode.number else holds["regression"]._replace(lr=0.02)
    if model.network.heads != 1:
        # A new head that has few features to choose from must be free to change them.
        heads = [weight for name, weight in weights.items() if model.network.head_of(name) is not None]
        features = min((weight[0].numel() for weight in heads if weight.dim() > 1), default=math.inf)
        hold = holds["own head"]
        return hold._replace(curvature_weight=float(min(hold.curvature_weight, features)))
    classes = likelihood.logits.shape[-1] if isinstance(likelihood, Categorical) else 2
    # In a small task, classes can be missing by chance.
    is_partial = len(episode.examples.y.unique()) <= 0.75 * classes and episode.size >= 5 * classes
    if is_partial:
        return holds["own classes"]
    # A network learns a small task by heart, and its Fisher then understates what it must keep.
    smallness = min(1.0, max(0.0, math.log(20_000 / episode.size, 20)))
    ends = zip(holds["shared"], holds["shared and small"], strict=True)
    return _Hold(*(usual + smallness * (small - usual) for usual, small in ends))
