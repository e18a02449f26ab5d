"""The interface of a method, and the training settings that all methods share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from torch import Tensor

from ..effects.posterior import Posterior
from ..elbo.terms import Terms
from ..models.net import BayesianNet
from ..models.prediction import Prediction
from ..settings import Settings, check_choice, check_count, check_number
from .episode import Episode
from .loop import descend
from .state import State

__all__ = ["Method", "Predictor"]

Predictor = Callable[..., Prediction]

_EPOCHS, _LEAST_STEPS, _BATCH_SIZE = 10, 300, 256


@dataclass(frozen=True, kw_only=True)
class Method(Settings):
    """A subclass is a frozen dataclass that defines `update` and `predictor`.

    Settings that are left unset are resolved for each task, and stored with the result.

    Args:
        epochs: passes over each task's data, fractions too.
        batch_size: examples in a step, or `None` for the whole task.
        optimizer: "adam" or "sgd".
        schedule: how `lr` changes over a task: "constant" or "cosine".
        compile: put the step through `torch.compile`. That takes 10 to 40 s, and so pays only in long fits.
    """

    epochs: float | None = None
    batch_size: int | Literal["auto"] | None = "auto"
    lr: float | None = None
    optimizer: str | None = None
    schedule: str | None = None
    compile: bool | None = None

    optimizers: ClassVar[tuple[str, ...]] = ("adam", "sgd")
    retunable: ClassVar[tuple[str, ...]] = ()
    """The settings that only the predictor reads, and so can change after training."""
    replays: ClassVar[bool] = False
    """Whether `update` needs the earlier tasks' examples, in `episode.earlier`."""

    def __post_init__(self) -> None:
        check_number("epochs", self.epochs)
        check_count("batch_size", None if self.batch_size == "auto" else self.batch_size)
        check_number("lr", self.lr)
        check_choice("optimizer", self.optimizer, self.optimizers)
        check_choice("schedule", self.schedule, ["constant", "cosine"])
        if self.compile not in (None, True, False):
            raise ValueError(f"compile must be True or False, not {self.compile!r}.")

    def check(self, model: Any, tasks: int | None) -> None:
        """Refuse, before any training, a model or a number of tasks that this method cannot take."""
        if not isinstance(model, BayesianNet):
            raise ValueError(
                f"{type(self).__name__} trains a network, so its model must be a cl.BayesianNet. "
                "For any other Pyro model, use cl.VCL."
            )

    def init(self, model: Any) -> State:
        """The state before any task."""
        return {"weights": model.initial_values()}

    def update(self, model: Any, state: State, episode: Episode) -> State:
        """The state after one more task. It must not change the state that it is given."""
        raise NotImplementedError(f"{type(self).__name__} must define update(model, state, episode).")

    def predictor(self, model: Any, state: State, head: int, draws: int) -> Predictor:
        """A function from inputs to a prediction. The model that predicts need not be the one that trains on."""
        raise NotImplementedError(f"{type(self).__name__} must define predictor(model, state, head, draws).")

    def tuned_predictor(self, model: Any, state: State, episode: Episode, draws: int) -> Predictor:
        """`predictor` after training a throwaway copy on `episode`, as `Coreset` asks for."""
        return self.predictor(model, self.update(model, state, episode), episode.head, draws)

    def retuned(self, **changes: Any) -> Self:
        if fixed := sorted(changes.keys() - set(self.retunable)):
            free = f"Only {', '.join(self.retunable)} can." if self.retunable else "Train a new learner."
            raise ValueError(f"{fixed[0]} of {type(self).__name__} cannot change after training. {free}")
        return replace(self, **changes)

    def posterior(self, model: Any, state: State) -> Posterior:
        raise ValueError(f"{type(self).__name__} keeps point estimates, not a posterior.")

    def defaults(self, model: Any, episode: Episode) -> dict[str, Any]:
        """Values for unset settings. A small task gets more epochs, so that it gets enough steps."""
        return {
            "epochs": self.epochs_for(episode, _EPOCHS, _LEAST_STEPS),
            "batch_size": _BATCH_SIZE,
            "lr": 0.05 if self.optimizer == "sgd" else 1e-3,
            "optimizer": "adam",
            "schedule": "constant",
        }

    def epochs_for(self, episode: Episode, epochs: int, least_steps: int, batch_size: int = _BATCH_SIZE) -> int:
        per_epoch = episode.steps_per_epoch(batch_size if self.batch_size == "auto" else self.batch_size)
        return max(epochs, -(-least_steps // per_epoch))

    def resolve(self, model: Any, episode: Episode) -> Self:
        """This method with every unset setting filled in for one task."""
        defaults = self.defaults(model, episode).items()
        return replace(
            self, **{k: v for k, v in defaults if getattr(self, k) == ("auto" if k == "batch_size" else None)}
        )

    def batches(self, episode: Episode) -> Iterator[tuple[Tensor, Tensor]]:
        """The minibatches of a resolved method."""
        assert self.epochs is not None
        assert self.batch_size != "auto"
        return episode.batches(self.epochs, self.batch_size)

    def steps(self, episode: Episode) -> int:
        assert self.epochs is not None
        assert self.batch_size != "auto"
        return episode.steps(self.epochs, self.batch_size)

    def descend(
        self,
        parameters: Iterable[Tensor],
        loss: Callable[..., Tensor | Terms],
        batches: Iterable[Sequence[Tensor]],
        episode: Episode,
        **options: Any,
    ) -> None:
        """Step down the loss of each of `batches`. `options` are `rates` and `foreign`, as for `loop.descend`."""
        options |= {
            "lr": self.lr,
            "optimizer": self.optimizer,
            "schedule": self.schedule,
            "compiled": bool(self.compile),
        }
        descend(parameters, loss, batches, episode, steps=self.steps(episode), **options)
