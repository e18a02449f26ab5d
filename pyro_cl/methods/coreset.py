"""A few stored examples of each task (Nguyen et al. 2018), around any method."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from ..data.examples import Examples
from ..effects.posterior import Posterior
from ..settings import check_choice, check_count
from .episode import Episode
from .method import Method, Predictor
from .state import State
from .vcl import VCL

__all__ = ["Coreset", "k_center"]

_TUNING_EPOCHS, _LEAST_TUNING_STEPS = 20, 100


@dataclass(frozen=True)
class Coreset(Method):
    """Takes `size` examples out of each task, and tunes a throwaway copy of the model on them before it predicts.

    A head is tuned on the examples of the tasks that used it. `epochs`, `batch_size` and `lr` are for that tuning.

    Args:
        selection: "random", or "k-center": greedy cover of the inputs.
    """

    method: Method = field(default_factory=VCL)
    size: int = 40
    selection: str = "random"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("size", self.size)
        check_choice("selection", self.selection, ["random", "k-center"])
        if not isinstance(self.method, Method) or isinstance(self.method, Coreset):
            raise ValueError(f"A coreset goes around one other method, such as cl.VCL(), not {self.method!r}.")

    @property
    def replays(self) -> bool:  # type: ignore[override]
        return self.method.replays

    def check(self, model: Any, tasks: int | None) -> None:
        super().check(model, tasks)
        self.method.check(model, tasks)

    def retuned(self, **changes: Any) -> Self:
        return replace(self, method=self.method.retuned(**changes))

    def resolve(self, model: Any, episode: Episode) -> Self:
        if episode.size <= self.size:
            raise ValueError(
                f"A coreset of {self.size} would leave none of the task's {episode.size} examples. Lower size."
            )
        rest = replace(episode, examples=episode.examples.select(torch.arange(self.size, episode.size)))
        return replace(self, method=self.method.resolve(model, rest))

    def init(self, model: Any) -> State:
        return {"method": self.method.init(model), "coresets": []}

    def update(self, model: Any, state: State, episode: Episode) -> State:
        examples = episode.examples
        chosen = (
            k_center(examples.x, self.size)
            if self.selection == "k-center"
            else torch.randperm(episode.size)[: self.size]
        )
        is_left = torch.ones(episode.size, dtype=torch.bool).index_fill(0, chosen.cpu(), False)
        x, y = examples.batch(chosen)
        inner = self.method.update(model, state["method"], replace(episode, examples=examples.select(is_left)))
        return {"method": inner, "coresets": [*state["coresets"], {"x": x, "y": y, "head": episode.head}]}

    def predictor(self, model: Any, state: State, head: int, draws: int) -> Predictor:
        own = [coreset for coreset in state["coresets"] if coreset["head"] == head]
        if not own:
            return self.method.predictor(model, state["method"], head, draws)
        examples = Examples(torch.cat([coreset["x"] for coreset in own]), torch.cat([coreset["y"] for coreset in own]))
        episode = Episode(len(state["coresets"]), examples, head)
        tuning = self.method.resolve(model, episode)
        given = {
            name: getattr(self, name) for name in ("lr", "optimizer", "schedule", "compile") if getattr(self, name)
        }
        tuning = replace(
            tuning, **given, batch_size=tuning.batch_size if self.batch_size == "auto" else self.batch_size
        )
        tuning = replace(tuning, epochs=self.epochs or tuning.epochs_for(episode, _TUNING_EPOCHS, _LEAST_TUNING_STEPS))
        return tuning.tuned_predictor(model, state["method"], episode, draws)

    def posterior(self, model: Any, state: State) -> Posterior:
        """The posterior that is carried on, which has not seen the coresets."""
        return self.method.posterior(model, state["method"])


def k_center(x: Tensor, count: int) -> Tensor:
    """From a random row on, each time the row that is farthest from all those chosen."""
    x = x.flatten(1).float()
    x = x - x.mean(0)
    norms = x.square().sum(1)
    chosen, distances = [int(torch.randint(len(x), ()))], torch.full_like(norms, torch.inf)
    for _ in range(count - 1):
        distances = distances.minimum(norms - 2 * (x @ x[chosen[-1]]) + norms[chosen[-1]])
        distances[chosen[-1]] = -torch.inf
        chosen.append(int(distances.argmax()))
    return torch.tensor(chosen, device=x.device)
