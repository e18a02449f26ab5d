"""What of a recording must run in every step, and what can be left out or kept from step to step."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from ..effects.nested import instances_in
from .compiler import compiled
from .folding import folded
from .recording import Buffer, Operation, Recording, Routes, View
from .source import write

__all__ = ["Program", "varying_operations"]


def varying_operations(recording: Recording, learned: Collection[Buffer]) -> set[Operation] | None:
    """Those that must run in every step, or `None` if what the call does depends on numbers that vary."""
    varying, found = {*recording.inputs, *learned}, set[Operation]()
    while True:
        before, used = len(found), set[Buffer]()
        for operation in recording.operations:
            # A write cannot move ahead of a step's earlier read, and one that outlives the step counts each time.
            is_bound = any(buffer in used or not buffer.is_made for buffer in operation.writes)
            if operation.is_random or is_bound or not varying.isdisjoint([*operation.reads, *operation.made]):
                found.add(operation)
                varying.update(filter(None, operation.made), operation.writes)
                used.update(operation.reads)
        if len(found) == before:
            return found if varying.isdisjoint(recording.inspected) else None


class Program:
    """Gives `outputs` for new inputs. What does not vary is worked out again only when a tensor behind it changes.

    With `fuse`, the rest goes through `torch.compile`, up to the optimiser's own fused step.
    """

    def __init__(
        self, recording: Recording, varying: Collection[Operation], outputs: Sequence[View], fuse: bool
    ) -> None:
        needed = _needed(recording.operations, outputs)
        steady, each_step = ([op for op in needed if (op in varying) == side] for side in (False, True))
        inputs = [View(buffer, buffer.layout, None) for buffer in recording.inputs]
        kept = _handed_on({buffer for operation in steady for buffer in operation.made}, each_step, outputs)
        self.prepare = _Stage([], steady, kept)
        if not fuse:
            self.stages = [_Stage([*inputs, *kept], _needed(folded(each_step, outputs), outputs), outputs)]
        else:
            cut = next((i for i, op in enumerate(each_step) if "_fused" in op.function.name()), len(each_step))
            between = _handed_on(None, each_step[cut:], outputs)
            head = _Stage([*inputs, *kept], each_step[:cut], between, recording.routes)
            self.stages = [head, _Stage(between, each_step[cut:], outputs)]
        self.watched = list({b: b.tensor for op in steady for b in op.reads if b.can_change}.values())
        self.versions: list[int] | None = None
        self.prepared: Sequence[Tensor] = ()

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        versions = [tensor._version for tensor in self.watched]
        if versions != self.versions:
            self.prepared, self.versions = self.prepare(()), versions
        values: Sequence[Tensor] = (*inputs, *self.prepared)
        for stage in self.stages:
            values = stage(values)
        return values


class _Stage:
    def __init__(
        self,
        given: Sequence[View],
        operations: Sequence[Operation],
        outputs: Sequence[View],
        routes: Routes | None = None,
    ) -> None:
        source = write(given, operations, outputs, routes)
        self.function, self.tensors = source.function() if routes is None else compiled(source), source.tensors

    def __call__(self, values: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.function(*values, *self.tensors)


def _needed(operations: Sequence[Operation], outputs: Sequence[View]) -> list[Operation]:
    """Random draws and checks always stay, so that a replay uses the random stream and fails as the call would."""
    live, kept = {view.buffer for view in outputs}, []
    for operation in reversed(operations):
        changed = [*operation.writes, *filter(None, operation.made)]
        if operation.is_random or not changed or any(buffer in live or not buffer.is_made for buffer in changed):
            kept.append(operation)
            live.update(operation.reads)
    return kept[::-1]


def _handed_on(among: Collection[Any] | None, operations: Sequence[Operation], outputs: Sequence[View]) -> list[View]:
    """The views that `operations` and `outputs` take of buffers `among` some, by default all that were made earlier."""
    own = {buffer for operation in operations for buffer in operation.made}
    views = instances_in([outputs, *([operation.args, operation.kwargs] for operation in operations)], View)
    taken = (v for v in views if v.buffer.is_made and v.buffer not in own and (among is None or v.buffer in among))
    return list({view.place: view for view in taken}.values())
