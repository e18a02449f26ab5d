"""Between a user's data and a network: checks, scaling and labels, on the way in and on the way out."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .data.examples import Examples, as_examples, as_tensor, check_finite
from .data.schema import Encoding, Schema
from .data.stream import Task
from .models.likelihoods import Bernoulli, Categorical, Gaussian
from .models.net import BayesianNet
from .models.prediction import ClassPrediction, Prediction
from .models.targets import check_data

__all__ = ["Intake", "own_tensor"]

Record = Mapping[str, Any]


class Intake:
    """Reads data as the tasks in `history` were read.

    Attributes:
        encoding: fitted on the first task, and fixed from then on.
    """

    def __init__(self, model: BayesianNet, history: Sequence[Record], device: torch.device) -> None:
        self.model, self.history, self.device = model, history, device
        self.encoding = Encoding.restore(history[0]["encoding"]) if history else None

    def task(self, x: Any, y: Any = None, head: int | None = None) -> tuple[Examples, dict[str, Any]]:
        """Checked examples as the network takes them, and what the history must record of them."""
        task, schema = x if isinstance(x, Task) else None, self.encoding.schema if self.encoding else Schema()
        head = self.model.network.head_number(task.head if task and head is None else head)
        classes = self._classes(head)
        if task:
            x, classes = task.train, _merged(classes, task.classes)
            if self.encoding and task.schema.columns != schema.columns:
                raise ValueError(f"Task {task.name} has other columns than the tasks that the learner has learned.")
            schema = task.schema
        elif _is_frame(x):
            x, schema = self._frame(x, y)
        if y is not None and not isinstance(y, Tensor) and np.asarray(y).dtype.kind in "OUS":
            y, classes = self._numbered(y, classes)
        elif y is not None and classes and not task:
            y, classes = self._numbered(as_tensor(y, "y").tolist(), classes)
        examples = as_examples(x, y)
        encoding = self.encoding or self._fit_encoding(schema, examples)
        record = {"name": task.name if task else None, "head": head, "classes": classes}
        record |= {"target_shape": list(examples.y.shape[1:])} | (
            {} if self.history else {"encoding": encoding.describe()}
        )
        examples = examples.replace(y=encoding.scaled_targets(examples.y)).then(encoding.inputs)
        try:
            check_data(self.model.network, examples.batch(slice(2))[0], examples.y, head)
        except ValueError as error:
            if task or not classes or "out of range" not in str(error):
                raise
            raise ValueError(f"With this task, head {head} has more labels than outputs: {classes}.") from None
        like = next(iter(self.model.network.tensors().values())).new_empty(0, device=self.device)
        return examples.to(self.device).then(partial(self.model.network.inputs, like=like)), record

    def inputs(self, x: Any, head: int) -> Tensor:
        """New inputs as the network takes them."""
        assert self.encoding is not None
        x = self._frame(x, None)[0] if _is_frame(x) else as_tensor(x, "x")
        if not x.dim() or not len(x):
            raise ValueError("x is empty: a prediction needs at least one row.")
        check_finite(x, "x")
        x = self.encoding.inputs(x)
        check_data(self.model.network, x[:2], None, head)
        return x

    def in_users_terms(self, prediction: Prediction, head: int) -> Prediction:
        """`prediction` with the shape, units and labels of the head's training targets."""
        records = [record for record in self.history if record["head"] == head] or self.history
        prediction = prediction.shaped(records[-1]["target_shape"])
        if isinstance(prediction, ClassPrediction):
            prediction.classes = self._classes(head)
        elif self.encoding and self.encoding.targets:
            prediction = prediction.rescaled(*(moment.to(self.device) for moment in self.encoding.targets))
        return prediction

    def _fit_encoding(self, schema: Schema, examples: Examples) -> Encoding:
        likelihood, y = self.model.network.likelihood, examples.y.double()
        # A fixed noise or a pretrained network is in the user's units already.
        may_scale = (
            isinstance(likelihood, Gaussian) and likelihood.noise is None and not self.model.patterns["pretrained"]
        )
        # A network's prior and step size are made for outputs near unit scale.
        is_far = y.mean(0).abs().max() > 5 or not 0.1 < y.std(0, correction=0).max() < 5
        targets = y if may_scale and (schema.scaling or is_far) else None
        return Encoding.fit(schema, examples.x if schema.scaling else None, targets)

    def _classes(self, head: int) -> Any:
        return next((record["classes"] for record in reversed(self.history) if record["head"] == head), None)

    def _frame(self, frame: Any, y: Any) -> tuple[Tensor, Schema]:
        from .data.tables import Table

        if self.encoding is None:
            if getattr(y, "name", None) in frame.columns:
                raise ValueError(f"x still holds the target column {y.name!r}. Drop it first.")
            return Table(frame).features()
        schema = self.encoding.schema
        return Table(frame).read(schema) if schema.columns else as_tensor(frame, "x"), schema

    def _numbered(self, y: Any, classes: Sequence[Any] | None) -> tuple[Tensor, list[Any]]:
        """Class numbers for labels. A new label takes the next free output."""
        if not isinstance(self.model.network.likelihood, Categorical | Bernoulli):
            raise ValueError("y holds text, which only a categorical or Bernoulli likelihood can take.")
        labels = np.asarray(y, dtype=object).flatten().tolist()
        if missing := [row for row, label in enumerate(labels) if not isinstance(label, str | int)]:
            raise ValueError(f"y holds {labels[missing[0]]!r} in row {missing[0]}, which is no label.")
        known = [*(classes or ()), *sorted(set(labels).difference(classes or ()), key=str)]
        numbers = {label: number for number, label in enumerate(known)}
        return torch.tensor([numbers[label] for label in labels], dtype=torch.long), known


def own_tensor(values: Any) -> Tensor:
    """An array or a stream's data as a user's own model expects it: in torch's default precision."""
    tensor = as_tensor(values, "Each array")
    return tensor.to(torch.get_default_dtype()) if tensor.is_floating_point() else tensor


def _is_frame(x: Any) -> bool:
    return hasattr(x, "columns") and hasattr(x, "iloc")


def _merged(old: Sequence[Any] | None, new: Sequence[Any] | None) -> list[Any] | None:
    """Where tasks reuse an output for different classes, it stands for all of them."""
    if not old or not new:
        return list(old or new or ()) or None
    shared = [a if str(b) in str(a).split("|") else f"{a}|{b}" for a, b in zip(old, new, strict=False)]
    return [*shared, *old[len(new) :], *new[len(old) :]]
