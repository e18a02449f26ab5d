"""Incremental bagging, a baseline of Lee et al. (2017), Table 3."""

from dataclasses import dataclass, replace
from typing import Any

from .episode import Episode
from .method import Predictor
from .point import PointMethod, ensemble_predictor
from .state import State

__all__ = ["Bagging"]


@dataclass(frozen=True, kw_only=True)
class Bagging(PointMethod):
    """A network for each task. A prediction averages those that were trained on its head.

    Args:
        transfer: start each network from the one before, instead of from new weights.
    """

    transfer: bool = False

    def init(self, model: Any) -> State:
        return super().init(model) | {"networks": []}

    def update(self, model: Any, state: State, episode: Episode) -> State:
        start = state["weights"]
        if episode.number and not self.transfer:
            unused = set(model.trainable()) - set(model.trainable(episode.head))
            start = start | {n: w.to(episode.device) for n, w in model.initial_values().items() if n not in unused}
            episode = replace(episode, is_fresh=True)
        weights = self.train(model, start, episode)
        return {"weights": weights, "networks": [*state["networks"], {"weights": weights, "head": episode.head}]}

    def predictor(self, model: Any, state: State, head: int, draws: int) -> Predictor:
        return ensemble_predictor(model, _members(state, head), head)

    def tuned_predictor(self, model: Any, state: State, episode: Episode, draws: int) -> Predictor:
        tuned = [self.train(model, weights, episode) for weights in _members(state, episode.head)]
        return ensemble_predictor(model, tuned, episode.head)


def _members(state: State, head: int) -> list[Any]:
    return [network["weights"] for network in state["networks"] if network["head"] == head] or [state["weights"]]
