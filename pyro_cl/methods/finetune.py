"""Fine-tuning, alone or with the transfer techniques of Lee et al. (2017)."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..models.net import BayesianNet
from ..models.network import LIKELIHOOD, Weights
from ..settings import check_number
from .episode import Episode
from .point import Penalty, PointMethod
from .state import State
from .training_layers import layer_order

__all__ = ["Finetune", "TransferMethod", "last_layer"]


@dataclass(frozen=True, kw_only=True)
class TransferMethod(PointMethod):
    """A method that trains each task near a reference network.

    Args:
        l2: L2-transfer: lambda in the penalty lambda ||w - reference||^2.
        drop: drop-transfer: the rate at which a node's weights fall back to the reference.
            Weights that no task has trained yet fall back to 0.
    """

    l2: float | None = None
    drop: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("l2", self.l2, zero=True)
        check_number("drop", self.drop, zero=True, below=1)

    def defaults(self, model: Any, episode: Episode) -> dict[str, Any]:
        return super().defaults(model, episode) | {"l2": 0.0, "drop": 0.0}

    def train_near(
        self,
        model: BayesianNet,
        start: Mapping[str, Tensor],
        reference: Mapping[str, Tensor],
        episode: Episode,
        extra: Penalty | None = None,
        names: list[str] | None = None,
    ) -> Weights:
        """Train from `start`, held to `reference`, which has only weights that mean something already."""
        held = [name for name in names or model.trainable(episode.head) if name in reference] if self.l2 else []

        def penalty(weights: Weights, x: Tensor) -> Tensor:
            distance = sum(functional.mse_loss(weights[name], reference[name], reduction="sum") for name in held)
            return (self.l2 or 0.0) * distance + (extra(weights, x) if extra else torch.zeros(()))

        options: dict[str, Any] = {"names": names, "drop": self.drop or 0.0, "drop_to": reference}
        return self.train(model, start, episode, penalty if held or extra else None, **options)

    @staticmethod
    def trained_part(model: BayesianNet, weights: Mapping[str, Tensor], heads: Collection[int]) -> Weights:
        """Those of `weights` that were pretrained, or trained by a task with one of `heads`."""
        known = {name for head in heads for name in model.trainable(head)}
        return {name: w for name, w in weights.items() if name in known or model.is_given(name)}


@dataclass(frozen=True, kw_only=True)
class Finetune(TransferMethod):
    """Trains on from the last task's weights. With its defaults, it is the floor that other methods are held to.

    Args:
        dropout: the rate of ordinary dropout at the inputs of linear and convolutional layers.
        last_layer: after the first task, train only the layer that runs last.
        later_epochs: `epochs` for the tasks after the first, such as a fraction of one.
    """

    dropout: float = 0.0
    last_layer: bool = False
    later_epochs: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("dropout", self.dropout, zero=True, below=1)
        check_number("later_epochs", self.later_epochs)
        if self.dropout and self.drop:
            raise ValueError("Give dropout or drop, not both: drop-transfer is dropout towards the last network.")

    def resolve(self, model: Any, episode: Episode) -> "Finetune":
        method = replace(self, epochs=self.later_epochs) if episode.number and self.later_epochs else self
        return super(Finetune, method).resolve(model, episode)

    def init(self, model: Any) -> State:
        return super().init(model) | {"heads": []}

    def update(self, model: Any, state: State, episode: Episode) -> State:
        start = model.initial_values(state["weights"])
        names = last_layer(model, start, episode) if self.last_layer and episode.number else None
        weights = self.train_near(model, start, self.trained_part(model, start, state["heads"]), episode, names=names)
        return {"weights": weights, "heads": sorted({*state["heads"], episode.head})}

    def train(self, *args: Any, **options: Any) -> Weights:
        if self.dropout:
            options.update(drop=self.dropout, drop_to=None)
        return super().train(*args, **options)


def last_layer(model: BayesianNet, weights: Mapping[str, Tensor], episode: Episode) -> list[str]:
    """The parameters of the task's own head or, with one head, of the layer that runs last. And the likelihood's."""
    names = model.trainable(episode.head)
    own = [name for name in names if model.network.head_of(name) is not None]
    last = own or layer_order(model, weights, episode.examples.batch(slice(2))[0], episode.head)[-1]
    return last + [name for name in names if name.startswith(LIKELIHOOD)]
