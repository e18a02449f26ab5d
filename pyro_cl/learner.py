"""A model, a method and the method's state, updated one task at a time."""

import copy
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from . import checkpoint
from .data.examples import Examples
from .data.stream import Task
from .effects.calls import Call, count_rows
from .effects.isolation import isolated
from .effects.nested import replace_instances
from .effects.posterior import Posterior
from .effects.site import Patterns
from .intake import Intake, own_tensor
from .methods.episode import Episode
from .methods.method import Method, Predictor
from .methods.state import State
from .models.identity import check_same_model, recipe, signature
from .models.net import BayesianNet
from .models.prediction import Prediction
from .settings import check_count, from_plain, is_described

__all__ = ["Learner"]

DRAWS = 100


class Learner:
    """Learns tasks in turn. It leaves no trace in Pyro's parameter store or the global random state.

    Args:
        model: a `BayesianNet` or, for `VCL`, any Pyro model.
        seed: decides everything that is random, a network's starting weights included.
        local: the sites of your own model that belong to one task, and so are not carried.
        progress: whether to show a bar while training.

    Attributes:
        state: the method's tensors.
        history: for each task, its head, size, resolved `settings` and training `log`.

    >>> import pyro_cl as cl
    >>> learner = Learner(cl.BayesianNet(cl.MLP([4, 8, 2], heads=2)), cl.VCL(cl.MeanField(), epochs=1))
    >>> x, y = torch.randn(20, 4), torch.randint(2, (20,))
    >>> learner.update(x, y, head=0).predict(x, head=0).probs.shape
    torch.Size([20, 2])
    """

    def __init__(
        self,
        model: Any,
        method: Method,
        seed: int = 0,
        *,
        device: torch.device | str = "cpu",
        local: Patterns | None = None,
        progress: bool = False,
    ) -> None:
        if not isinstance(method, Method):
            raise ValueError(f"Expected a method such as cl.VCL(cl.MeanField()), not {method!r}.")
        check_count("seed", seed, least=0)
        method.check(model, None)
        self.model, self.method, self.seed, self.progress = model, method, int(seed), progress
        self.device = checkpoint.available(device)
        self.local = local if local is None or isinstance(local, str) else list(local)
        with isolated(self.seed, "init"):
            state = replace_instances(method.init(model), Tensor, lambda tensor: tensor.to(self.device))
        # One attribute, so that an interrupt cannot land between the state and its history.
        self._learned: tuple[State, list[dict[str, Any]]] = state, []
        self._earlier: list[tuple[Examples, int]] = []

    @property
    def state(self) -> State:
        return self._learned[0]

    @property
    def history(self) -> list[dict[str, Any]]:
        return self._learned[1]

    @property
    def posterior(self) -> Posterior:
        self._require_a_task()
        return self.method.posterior(self.model, self.state)

    def update(self, *args: Any, **kwargs: Any) -> Self:
        """Learn one more task. If that fails or is interrupted, the learner is as it was.

        For a `BayesianNet`, pass `x, y, head=`, or a `Task`, or a torch `Dataset` or `DataLoader` with `head=`.
        For your own model, pass its own arguments.
        """
        number = len(self.history)
        with isolated(self.seed, number, "update"), torch.enable_grad():
            if isinstance(self.model, BayesianNet):
                episode, record = self._network_episode(*args, **kwargs)
                episode = replace(episode, earlier=self._replayed())
            else:
                episode, record = self._own_episode(self._own_call(args, kwargs)), {"head": 0}
            method = self.method.resolve(self.model, episode)
            state = method.update(self.model, self.state, episode)
        record |= {"size": episode.size, "settings": method.describe(), "log": episode.log}
        if self.method.replays:
            self._earlier = [*episode.earlier, (episode.examples, episode.head)]
        self._learned = state, [*self.history, record]
        return self

    def recall(self, tasks: Iterable[Any]) -> None:
        """Hand a loaded `Joint` learner the tasks that it has learned: each a `Task`, or `(x, y, head)`."""
        episodes = [self._network_episode(*(task if isinstance(task, tuple) else (task,)))[0] for task in tasks]
        if [(e.size, e.head) for e in episodes] != [(record["size"], record["head"]) for record in self.history]:
            raise ValueError("These are not the tasks that the learner has learned: their sizes or heads differ.")
        self._earlier = [(episode.examples, episode.head) for episode in episodes]

    def _replayed(self) -> tuple[tuple[Examples, int], ...]:
        if self.method.replays and len(self._earlier) < len(self.history):
            raise ValueError(
                "This method trains on all tasks, and a checkpoint holds none. Call learner.recall(tasks)."
            )
        return tuple(self._earlier[: len(self.history)])

    def primed(self, task: Task) -> Self:
        """An untrained copy that scales and labels data as it would after `task`, for scores from before training."""
        other = copy.copy(self)
        other._learned = self.state, [self._network_episode(task)[1]]
        return other

    def retuned(self, **changes: Any) -> Self:
        """A learner with the same state and other settings for its predictor, such as IMM's `alpha`."""
        other = copy.copy(self)
        other.method = self.method.retuned(**changes)
        other.method.check(self.model, len(self.history) if "alpha" in changes and self.history else None)
        return other

    def predict(self, *args: Any, draws: int = DRAWS, **kwargs: Any) -> Any:
        """A `ClassPrediction` or a `ValuePrediction`, from `draws` draws of the posterior.

        For a `BayesianNet`, pass `x, head=`. For your own model, pass its own arguments without the
        observations, and `site=` if it has several observed sites.
        """
        self._require_a_task()
        if isinstance(self.model, BayesianNet):
            return self._predict_network(*args, draws=draws, **kwargs)
        args, own_kwargs = self._own_call(args, kwargs)
        return self.predictor(0, draws)(*args, **own_kwargs)

    def predictor(self, head: int = 0, draws: int = DRAWS) -> Predictor:
        """`predict` for one head, trained or not, that prepares the method's model only once."""
        check_count("draws", draws)
        self._require_a_task()
        key = self.seed, len(self.history), head
        with isolated(*key, "predictor"), torch.enable_grad():
            predictor = self.method.predictor(self.model, self.state, head, draws)

        def predict(*args: Any, **kwargs: Any) -> Prediction:
            with isolated(*key, "predict"), torch.no_grad():
                if not isinstance(self.model, BayesianNet):
                    return predictor(*args, **kwargs)
                intake = Intake(self.model, self.history, self.device)
                return intake.in_users_terms(predictor(intake.inputs(args[0], head)), head)

        return predict

    def _predict_network(self, x: Any, head: int | None = None, *, draws: int) -> Prediction:
        head = self.model.network.head_number(head)
        trained = [record for record in self.history if record["head"] == head]
        if not trained:
            heads = sorted({record["head"] for record in self.history})
            raise ValueError(f"Head {head} has learned no task yet. The trained heads are {heads}.")
        return self.predictor(head, draws)(x)

    def _network_episode(self, x: Any, y: Any = None, head: int | None = None) -> tuple[Episode, dict[str, Any]]:
        if self.method.replays and isinstance(x, Tensor) and isinstance(y, Tensor):
            x, y = x.clone(), y.clone()  # The user may refill these for the next task.
        examples, record = Intake(self.model, self.history, self.device).task(x, y, head)
        return Episode(len(self.history), examples, record["head"], progress=self.progress), record

    def _own_call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        if len(args) == 1 and isinstance(args[0], Task):
            args = own_tensor(args[0].train.x), own_tensor(args[0].train.y)
        call = replace_instances((args, dict(kwargs)), np.ndarray, own_tensor)
        return replace_instances(call, Tensor, lambda tensor: tensor.to(self.device))

    def _own_episode(self, call: Call) -> Episode:
        rows = torch.arange(count_rows(call))
        if not len(rows):
            raise ValueError("The task is empty: it needs at least one example.")
        return Episode(len(self.history), Examples(rows, rows), call=call, local=self.local, progress=self.progress)

    def _require_a_task(self) -> None:
        if not self.history:
            raise ValueError("The learner has learned nothing yet. Call update first.")

    def save(self, path: str | os.PathLike[str], extra: Mapping[str, Any] | None = None) -> None:
        """Write a checkpoint in one step. `extra` is plain data to keep in the same file."""
        content = {"method": self.method.describe(), "seed": self.seed, "local": self.local, "extra": dict(extra or {})}
        content["recipe"] = recipe(self.model)
        checkpoint.write(path, content | {"model": signature(self.model), "state": self.state, "history": self.history})

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        model: Any,
        method: Method | None = None,
        *,
        device: torch.device | str = "cpu",
    ) -> "Learner":
        """The learner that `save` wrote, for the same `model`. It needs no training data.

        Pass `method` only if its settings hold something that plain data cannot, such as a `functools.partial`.
        """
        return cls.restore(checkpoint.read(path, checkpoint.available(device), method), model, method, device)

    @classmethod
    def restore(cls, content: Mapping[str, Any], model: Any, method: Method | None, device: Any) -> "Learner":
        """`load`, from what `checkpoint.read` gave."""
        check_same_model(content["model"], signature(model))
        if method is None:
            method = from_plain(content["method"])
        elif not is_described(method, content["method"]):
            raise ValueError(f"The checkpoint was made with other settings: {content['method']}.")
        learner = cls(model, method, content["seed"], device=device, local=content["local"])
        learner._learned = content["state"], content["history"]
        return learner

    def __repr__(self) -> str:
        return f"Learner({type(self.method).__name__}, {len(self.history)} tasks learned)"
