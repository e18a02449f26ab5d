"""Training on all tasks at once: the ceiling for a continual method."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..data.examples import Examples
from .episode import Episode
from .point import PointMethod, trainable_copy
from .state import State
from .training_layers import TrainingLayers

__all__ = ["Joint"]


@dataclass(frozen=True, kw_only=True)
class Joint(PointMethod):
    """After each task, trains on from the last weights with every example so far.

    The learner holds those examples in memory, and a checkpoint does not: after `Learner.load`,
    hand them back with `learner.recall(tasks)`.
    """

    replays: ClassVar[bool] = True

    def update(self, model: Any, state: State, episode: Episode) -> State:
        tasks = [*episode.earlier, (episode.examples, episode.head)]
        names = list(dict.fromkeys(name for _, head in tasks for name in model.trainable(head)))
        weights = trainable_copy(model, state["weights"], names)
        layers = TrainingLayers(model, weights, 0.0, {})
        owners = torch.cat([torch.full_like(examples.rows, i) for i, (examples, _) in enumerate(tasks)])
        pool = replace(
            episode, examples=Examples(torch.cat([torch.arange(len(e)) for e, _ in tasks]).to(owners), owners)
        )

        def loss(rows: Tensor, owner: Tensor) -> Tensor:
            by_head: dict[int, list[tuple[Tensor, Tensor]]] = {}
            for i in owner.unique().tolist():
                by_head.setdefault(tasks[i][1], []).append(tasks[i][0].batch(rows[owner == i]))
            batches = {head: [torch.cat(side) for side in zip(*parts, strict=True)] for head, parts in by_head.items()}
            terms = [
                len(x) / len(rows) * self.loss(model, layers.weights(), x, y, replace(episode, head=head))
                for head, (x, y) in batches.items()
            ]
            return torch.stack(terms).sum()

        self.descend([weights[name] for name in names], loss, self.batches(pool), pool)
        return {"weights": {name: weight.detach() for name, weight in weights.items()}}
