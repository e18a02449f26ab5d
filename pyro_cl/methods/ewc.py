"""Elastic weight consolidation (Kirkpatrick et al. 2017), as in equation 19 of Lee et al. (2017)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..distributions.precision import Precision
from ..models.network import Weights
from ..settings import check_choice, check_number
from .episode import Episode
from .fisher import STRUCTURES, task_precisions
from .point import PointMethod
from .state import State

__all__ = ["EWC"]

Term = tuple[Precision, Tensor]
"""A precision and the matrix of weights that it holds on to."""


@dataclass(frozen=True, kw_only=True)
class EWC(PointMethod):
    """Adds strength / 2 sum_k (w - w_k)^T F_k (w - w_k) to the mean loss, with F_k the Fisher per example.

    Args:
        strength: lambda. 1 is what Bayes' rule implies for tasks of equal size.
        online: keep one term, which holds the latest weights with the sum of all Fishers so far.
        decay: a factor on the older Fishers at each task.
        precision: "diagonal" or "kronecker".
        smoothing: as for `VCL`.
    """

    strength: float = 100.0
    online: bool = False
    decay: float = 1.0
    precision: str = "diagonal"
    smoothing: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("strength", self.strength, zero=True)
        check_number("smoothing", self.smoothing, zero=True, below=1)
        check_choice("precision", self.precision, STRUCTURES)
        if not 0 < self.decay <= 1:
            raise ValueError(f"decay must be above 0 and at most 1, not {self.decay!r}.")

    def init(self, model: Any) -> State:
        return super().init(model) | {"terms": []}

    def update(self, model: Any, state: State, episode: Episode) -> State:
        terms = [(Precision(**fields), centre) for fields, centre in state["terms"]]
        used = set(model.trainable(episode.head))
        active = [(precision, centre) for precision, centre in terms if precision.names[0] in used]

        def penalty(weights: Weights, _: Tensor) -> Tensor:
            return (
                self.strength / 2 * torch.stack([p.quadratic(p.matrix(weights) - centre) for p, centre in active]).sum()
            )

        weights = self.train(model, state["weights"], episode, penalty if active else None)
        terms = [(precision.with_values(self.decay * precision.values), centre) for precision, centre in terms]
        onto = [precision for precision, _ in terms] if self.online else []
        for precision in task_precisions(model, weights, episode, self.precision, self.smoothing, onto):
            terms = self._add(terms, (precision, precision.matrix(weights)))
        return {"weights": weights, "terms": [(vars(precision), centre) for precision, centre in terms]}

    def _add(self, terms: list[Term], new: Term) -> list[Term]:
        others = [term for term in terms if term[0].names != new[0].names]
        if self.online:
            return [*others, new]
        if self.precision == "kronecker" or len(others) == len(terms):
            return [*terms, new]
        # Diagonal terms add up to one, apart from a constant, so the state and the step do not grow.
        ((old, centre),) = (term for term in terms if term[0].names == new[0].names)
        total = old.values + new[0].values
        return [*others, (old.with_values(total), centre.lerp(new[1], (new[0].values / total).nan_to_num(1.0)))]
