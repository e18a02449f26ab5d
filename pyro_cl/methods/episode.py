"""One task, as a method receives it."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..data.examples import Examples
from ..effects.calls import Call, rows_per_chunk
from ..effects.site import Patterns

__all__ = ["Episode"]


@dataclass(frozen=True, eq=False)
class Episode:
    """A task's training data, and where it stands in the sequence.

    Attributes:
        number: how many tasks came before.
        examples, head: the data of a `BayesianNet`.
        call, local: the arguments of any other model, and its sites that belong to one task.
        earlier: the examples and heads of the tasks before, for a method that `replays` them.
        is_fresh: whether a later task trains a new network, which must learn its own BatchNorm statistics.
        log: the training loop adds a row to it every few steps.
    """

    number: int
    examples: Examples
    head: int = 0
    call: Call | None = None
    local: Patterns | None = None
    earlier: tuple[tuple[Examples, int], ...] = ()
    is_fresh: bool = False
    progress: bool = False
    log: list[dict[str, float]] = field(default_factory=list)

    @property
    def size(self) -> int:
        return len(self.examples)

    @property
    def device(self) -> torch.device:
        return self.examples.y.device

    def chunks(self, most: int | None = None) -> list[Tensor]:
        """Row numbers for a pass that takes no steps: all of them, or a random `most`."""
        rows = torch.randperm(self.size, device=self.device)[:most]
        return list(rows.split(rows_per_chunk(self.examples.batch(slice(1))[0])))

    def holding_out(self, count: int) -> tuple[Examples, "Episode"]:
        """`count` random examples, and this task without them."""
        order = torch.randperm(self.size, device=self.device)
        return self.examples.select(order[:count]), replace(self, examples=self.examples.select(order[count:]))

    def steps_per_epoch(self, batch_size: int | None) -> int:
        return math.ceil(self.size / (batch_size or self.size))

    def steps(self, epochs: float, batch_size: int | None) -> int:
        return max(1, round(epochs * self.steps_per_epoch(batch_size)))

    def batches(self, epochs: float, batch_size: int | None) -> Iterator[tuple[Tensor, Tensor]]:
        """Shuffled minibatches. Their sizes differ by at most one, so no example counts more than another."""
        count = self.steps_per_epoch(batch_size)
        orders = (torch.randperm(self.size, device=self.device).tensor_split(count) for _ in itertools.count())
        rows = itertools.islice(itertools.chain.from_iterable(orders), self.steps(epochs, batch_size))
        return map(self.examples.batch, rows)
