"""Cutting a data set into a stream of tasks.

Every function takes these:

- `scenario`: "task" (a head per task), "masked" (one head, scored within the task's classes), "domain" (one
  head whose outputs each task reuses) or "class" (one head over all classes, which never sees the task).
- `validation`: the fraction of the training examples that is held out for choosing settings.
- `seed`: for that split, and for any permutation or shuffled class order.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..settings import as_plain, check_choice, check_count, check_number
from .dataset import Dataset
from .examples import Examples
from .schema import column_key
from .stream import SCENARIOS, Stream, Task, task_name

__all__ = ["Stream", "Task", "by_column", "disjoint", "overlapping", "permuted", "rotated", "split"]

_MOST_TASKS = 1000

Order = Sequence[int | str] | str | None


def split(
    data: Dataset,
    tasks: int | None = None,
    *,
    classes_per_task: int | None = None,
    order: Order = None,
    scenario: str = "task",
    validation: float = 0.0,
    seed: int = 0,
) -> Stream:
    """Tasks with classes of their own: 0/1, 2/3 and so on. Classes that are left over join the last task.

    Args:
        tasks, classes_per_task: give either. With both, only the first `tasks` groups are used.
        order: the labels in the order that they are met, or "shuffled".
    """
    check_count("tasks", tasks)
    check_count("classes_per_task", classes_per_task)
    classes = _class_order(data, order, seed)
    size = classes_per_task or (len(classes) // tasks if tasks else 2)
    count = tasks or len(classes) // size
    least = 1 if scenario == "class" else 2
    if size < least or not 0 < count * size <= len(classes):
        raise ValueError(
            f"{len(classes)} classes are too few for {count or 1} tasks of {max(size, least)} classes each."
        )
    groups = [classes[i * size : (i + 1) * size] for i in range(count)]
    if not (tasks and classes_per_task):
        groups[-1] += classes[count * size :]
    return _by_class("split", data, groups, scenario, validation, seed)


def disjoint(
    data: Dataset,
    tasks: int = 2,
    *,
    order: Order = None,
    scenario: str = "class",
    validation: float = 0.0,
    seed: int = 0,
) -> Stream:
    """The first half of the classes and then the second, with one head over all of them (Lee et al. 2017)."""
    stream = split(data, tasks, order=order, scenario=scenario, validation=validation, seed=seed)
    stream.config["stream"] = "disjoint"
    return stream


def overlapping(
    data: Dataset,
    tasks: int | None = None,
    *,
    order: Order = None,
    scenario: str = "task",
    validation: float = 0.0,
    seed: int = 0,
) -> Stream:
    """Pairs that share a class: 0/1, 1/2, 2/3 and so on (Phan et al. 2022)."""
    check_count("tasks", tasks)
    classes = _class_order(data, order, seed)
    if (tasks or 1) >= len(classes):
        raise ValueError(f"{len(classes)} classes give at most {len(classes) - 1} overlapping tasks.")
    groups = [classes[i : i + 2] for i in range(tasks or len(classes) - 1)]
    return _by_class("overlapping", data, groups, scenario, validation, seed)


def permuted(
    data: Dataset, tasks: int = 10, *, scenario: str = "domain", validation: float = 0.0, seed: int = 0
) -> Stream:
    """All the data in every task, with the features of each, the first included, in a new fixed order."""
    check_count("tasks", tasks)
    if data.schema.categories:
        raise ValueError(f"Only numeric features can be permuted, and {next(iter(data.schema.categories))!r} is text.")
    if data.schema.scaling:  # A feature's own scale would not follow it to its new place.
        data = replace(data, schema=replace(data.schema, scaling="all"))
    generator, features = torch.Generator().manual_seed(seed), data.train.batch(slice(1))[0].numel()
    orders = [torch.randperm(features, generator=generator) for _ in range(tasks)]
    cuts = [_Cut(f"permutation {i + 1}", transform=partial(_permute, order=order)) for i, order in enumerate(orders)]
    return _assemble("permuted", data, cuts, scenario, validation, seed)


def rotated(
    data: Dataset,
    tasks: int = 5,
    *,
    degrees: Sequence[float] | None = None,
    scenario: str = "domain",
    validation: float = 0.0,
    seed: int = 0,
) -> Stream:
    """All the images in every task, turned anticlockwise by `degrees`: by default, equal steps from 0 towards 180."""
    check_count("tasks", tasks)
    if data.schema.image_shape is None:
        raise ValueError(f"Only images can be rotated, and {data.name} holds none.")
    angles = [180 * i / tasks for i in range(tasks)] if degrees is None else degrees
    cuts = [
        _Cut(f"{a:g} degrees", transform=partial(_rotate, degrees=a, shape=data.schema.image_shape)) for a in angles
    ]
    return _assemble("rotated", data, cuts, scenario, validation, seed)


def by_column(
    data: Dataset,
    column: str,
    *,
    order: Sequence[Any] | None = None,
    scenario: str = "domain",
    validation: float = 0.0,
    seed: int = 0,
) -> Stream:
    """A task for each value of a table's column, which is then no longer a feature.

    Args:
        order: the values in the order that they are met. By default numbers ascend, and text is as it first appears.
    """
    schema, table = data.schema, data.train.inputs
    position = next((i for i, name in enumerate(schema.columns) if column_key(name) == column_key(column)), None)
    if position is None or not isinstance(table, Tensor):
        raise ValueError(
            f"{data.name} has no feature column {column!r}. It has: {', '.join(schema.columns) or 'none'}."
        )
    if len(schema.columns) == 1:
        raise ValueError(f"Without {column!r}, {data.name} has no features left.")
    column, values = schema.columns[position], table[:, position]
    text = schema.categories.get(column)
    named = {text[int(value)] if text else task_name(value): value for value in values.unique().tolist()}
    if len(named) > _MOST_TASKS:
        raise ValueError(f"Column {column!r} has {len(named):,} values, and a stream at most {_MOST_TASKS:,} tasks.")
    wanted = list(named) if order is None else [task_name(value) for value in order]
    if len(set(wanted)) < len(wanted) or not set(wanted) <= named.keys():
        raise ValueError(f"order must list distinct values from {', '.join(named)}, not {', '.join(wanted)}.")
    rest = table[:, [i for i in range(table.shape[1]) if i != position]]
    train, test = data.train.replace(inputs=rest), data.test.replace(inputs=rest)
    cuts = [_Cut(name, rows=(values, named[name])) for name in wanted]
    return _assemble(
        "by column",
        Dataset(data.name, train, test, data.classes, schema.without(column)),
        cuts,
        scenario,
        validation,
        seed,
    )


@dataclass(frozen=True)
class _Cut:
    """What makes one task of a data set."""

    name: str
    classes: Sequence[int] | None = None
    transform: Callable[[Tensor], Tensor] | None = None
    rows: tuple[Tensor, float] | None = None

    def apply(self, examples: Examples, renumber: bool) -> Examples:
        if self.rows is not None:
            examples = examples.select(self.rows[0][examples.rows] == self.rows[1])
        if self.classes is not None:
            matches = examples.y[:, None] == torch.tensor(self.classes)
            kept = matches.any(1)
            examples = examples.select(kept)
            if renumber:
                examples = examples.replace(y=matches[kept].long().argmax(1))
        return examples.then(self.transform) if self.transform else examples


def _permute(x: Tensor, order: Tensor) -> Tensor:
    return x.flatten(1).gather(1, order.to(x.device).expand(len(x), -1)).view(x.shape)


def _rotate(x: Tensor, degrees: float, shape: tuple[int, ...]) -> Tensor:
    cos, sin, aspect = math.cos(math.radians(degrees)), math.sin(math.radians(degrees)), shape[1] / shape[2]
    matrix = x.new_tensor([[[cos, -sin * aspect, 0], [sin / aspect, cos, 0]]])
    planes = x.reshape(1, -1, *shape[1:])  # every image as a channel of one, so that all share a grid
    grid = functional.affine_grid(matrix, list(planes.shape), align_corners=False)
    return functional.grid_sample(planes, grid, align_corners=False).view(x.shape)


def _class_order(data: Dataset, order: Order, seed: int) -> list[int]:
    if data.classes is None:
        raise ValueError(f"{data.name} has numeric targets, not classes. Make tasks with by_column.")
    if order is None:
        return list(range(len(data.classes)))
    if isinstance(order, str):
        check_choice("order", order, ["shuffled"])
        return torch.randperm(len(data.classes), generator=torch.Generator().manual_seed(seed)).tolist()
    labels, wanted = [str(label) for label in data.classes], [str(label) for label in as_plain(list(order))]
    if len(set(wanted)) < len(wanted) or not set(wanted) <= set(labels):
        raise ValueError(f"order must list distinct labels from {', '.join(labels)}, not {', '.join(wanted)}.")
    return [labels.index(label) for label in wanted]


def _by_class(kind: str, data: Dataset, groups: Sequence[Sequence[int]], *options: Any) -> Stream:
    labels = data.classes or ()
    cuts = [_Cut("/".join(str(labels[number]) for number in group), group) for group in groups]
    return _assemble(kind, data, cuts, *options)


def _assemble(kind: str, data: Dataset, cuts: Sequence[_Cut], scenario: str, validation: float, seed: int) -> Stream:
    check_choice("scenario", scenario, SCENARIOS)
    check_number("validation", validation, zero=True, below=1)
    if not cuts:
        raise ValueError("A stream needs at least one task.")
    if cuts[0].classes is None and scenario not in ("task", "domain"):
        raise ValueError(f"Every task of a {kind} stream has the same targets, so its scenario is 'domain' or 'task'.")
    order = torch.randperm(len(data.train), generator=torch.Generator().manual_seed(seed))
    held = round(validation * len(order))
    parts = {"train": data.train.select(order[held:].sort().values), "test": data.test}
    if validation:
        parts["validation"] = data.train.select(order[:held].sort().values)

    renumber, tasks = scenario in ("task", "domain"), []
    for number, cut in enumerate(cuts):
        examples = {part: cut.apply(whole, renumber) for part, whole in parts.items()}
        if empty := [part for part, some in examples.items() if not len(some)]:
            raise ValueError(f"Task {cut.name} has no {empty[0]} examples. It needs more data.")
        scored = tuple(cut.classes) if cut.classes and scenario != "class" else None
        scored = tuple(range(len(scored))) if scored and renumber else scored
        classes = (
            tuple(data.classes[k] for k in cut.classes) if data.classes and cut.classes and renumber else data.classes
        )
        head = number if scenario == "task" else 0
        tasks.append(Task(cut.name, **examples, head=head, scored=scored, classes=classes, schema=data.schema))

    outputs = len(data.classes) if data.classes else data.train.y[0].numel()
    if renumber and cuts[0].classes:
        outputs = max(len(cut.classes or ()) for cut in cuts)
    config = {"data": data.name, "stream": kind, "tasks": [cut.name for cut in cuts], "scenario": scenario}
    return Stream(tasks, scenario, outputs, data.classes is None, config | {"validation": validation, "seed": seed})
