"""Tasks, and a stream of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from .examples import Examples
from .schema import Encoding, Schema

__all__ = ["SCENARIOS", "Stream", "Task", "task_name"]

SCENARIOS = {
    "task": "task-incremental",
    "masked": "task-incremental (one head, scored within the task's classes)",
    "domain": "domain-incremental",
    "class": "class-incremental",
}


def task_name(value: Any) -> str:
    """The name of the task that a column's value stands for: 2020, not 2020.0."""
    return f"{value:.15g}" if isinstance(value, float) else str(value)


@dataclass(frozen=True, eq=False)
class Task:
    """One step of a stream.

    Attributes:
        head: the head that learns it and predicts for it.
        scored: the outputs among which it is scored, or `None` for all of them.
        classes: the label that each output stands for.
        schema: what the raw inputs hold. A learner scales them as it says.
    """

    name: str
    train: Examples
    test: Examples
    validation: Examples | None = None
    head: int = 0
    scored: tuple[int, ...] | None = None
    classes: tuple[int | str, ...] | None = None
    schema: Schema = field(default_factory=Schema)


@dataclass(frozen=True, eq=False)
class Stream:
    """Tasks in the order that they are learned.

    Attributes:
        scenario: a key of `SCENARIOS`.
        outputs: how many outputs each head of a network needs for it.
        config: how the stream was made, as results store it.
    """

    tasks: Sequence[Task]
    scenario: str = "domain"
    outputs: int | None = None
    is_regression: bool = False
    config: dict[str, Any] = field(default_factory=dict)

    @property
    def heads(self) -> int:
        return max(task.head for task in self.tasks) + 1

    @property
    def inputs(self) -> int:
        """How many numbers one input has when it reaches the network."""
        return Encoding(self.tasks[0].schema).inputs(self.tasks[0].train.batch(slice(1))[0]).numel()

    def __len__(self) -> int:
        return len(self.tasks)

    def __iter__(self) -> Iterator[Task]:
        return iter(self.tasks)

    def __getitem__(self, index: int) -> Task:
        return self.tasks[index]

    def __repr__(self) -> str:
        return f"Stream({SCENARIOS[self.scenario]}: {', '.join(task.name for task in self.tasks)})"
