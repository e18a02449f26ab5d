"""A saved learner's predictions for a file, as a table."""

from pathlib import Path
from typing import Any

import pandas
import torch
from torch import Tensor

from .. import checkpoint
from ..data.datasets import image_batch, read_npz
from ..data.examples import as_tensor
from ..data.images import image_files, read_images
from ..data.schema import Encoding, Schema
from ..data.stream import task_name
from ..data.table_files import read_table
from ..data.tables import Table
from ..experiments.run import CHECKPOINT
from ..learner import DRAWS, Learner
from ..models.identity import from_recipe
from ..models.prediction import ClassPrediction, Prediction

__all__ = ["prediction_table"]


def prediction_table(
    run: Path,
    source: Path,
    task: str | None = None,
    head: int | None = None,
    decimal: str | None = None,
    draws: int = DRAWS,
    device: str = "cpu",
) -> pandas.DataFrame:
    """A row for each row or image of `source`, in its order."""
    content = checkpoint.read(run / CHECKPOINT if run.is_dir() else run, checkpoint.available(device))
    if content["recipe"] is None or not content["history"]:
        raise ValueError("This command needs a trained cl.MLP. For any other model, use cl.Learner.load in Python.")
    learner = Learner.restore(content, from_recipe(content["recipe"]), None, device)
    schema = Encoding.restore(learner.history[0]["encoding"]).schema
    x, table, names = _read(source, schema, decimal)
    heads = _heads(learner, task, head, table, schema, len(x))
    parts = []
    for number in heads.unique().tolist():
        rows = (heads == number).nonzero().flatten()
        parts.append(_columns(learner.predict(x[rows], head=number, draws=draws)).set_axis(rows.tolist()))
    frame = pandas.concat(parts).sort_index()
    return frame if names is None else pandas.concat([pandas.DataFrame({"file": names}), frame], axis=1)


def _read(source: Path, schema: Schema, decimal: str | None) -> tuple[Tensor, Table | None, list[str] | None]:
    if not source.exists():
        raise ValueError(f"{source} does not exist.")
    if source.suffix.lower() == ".npz":
        arrays = read_npz(source)
        if "x" not in arrays and len(arrays) != 1:
            raise ValueError(f"{source} holds {', '.join(arrays)}. The inputs must be called x.")
        x = as_tensor(arrays.get("x", next(iter(arrays.values()))), "x")
        return (image_batch(x).flatten(1) if schema.image_shape else x[:, None] if x.dim() == 1 else x, None, None)
    if schema.columns:
        table = Table(read_table(source, schema.columns), decimal)
        return table.read(schema), table, None
    if not schema.image_shape:
        raise ValueError("The learner was trained on arrays with no column names, so it needs an .npz file.")
    if not (files := image_files(source)):
        raise ValueError(f"{source} holds no images.")
    return (read_images(files, schema.image_shape[1:], schema.image_shape[0]).flatten(1), None, [str(f) for f in files])


def _heads(
    learner: Learner, task: str | None, head: int | None, table: Table | None, schema: Schema, rows: int
) -> Tensor:
    known = {record["name"]: record["head"] for record in learner.history if record["name"] is not None}
    trained = {record["head"] for record in learner.history}
    if task is not None and task not in known:
        raise ValueError(f"The learner has no task {task!r}. It has: {', '.join(known)}.")
    if task is not None or head is not None or len(trained) == 1:
        return torch.full((rows,), known[task] if task is not None else min(trained) if head is None else head)
    if table is None or schema.task_column is None or schema.task_column not in table:
        raise ValueError(
            f"The learner has a head per task. Say which predicts with --head, or --task: {', '.join(known)}."
        )
    names = pandas.DataFrame(
        {schema.task_column: map(task_name, table.values(schema.task_column).tolist())}, table.frame.index
    )
    return torch.tensor(list(known.values()))[Table(names).codes(schema.task_column, list(known))]


def _columns(prediction: Prediction) -> pandas.DataFrame:
    figures: dict[str, Any]
    if isinstance(prediction, ClassPrediction):
        probs = prediction.log_probs.exp().cpu().reshape(len(prediction.log_probs), -1)
        figures = {"prediction": prediction.labels, "confidence": probs.amax(1)}
        figures |= {"entropy": prediction.entropy, "mutual_information": prediction.mutual_information}
        figures |= {f"p({label})": probs[:, k] for k, label in enumerate(prediction.classes or range(probs.shape[1]))}
    else:
        low, high = prediction.interval(0.9)
        figures = {"prediction": prediction.mean, "stddev": prediction.stddev, "lower_90": low, "upper_90": high}
    columns: dict[str, Any] = {}
    for name, values in figures.items():
        parts = values.float().cpu().reshape(len(values), -1).T.numpy() if isinstance(values, Tensor) else [values]
        columns |= {name if len(parts) == 1 else f"{name}_{i}": part for i, part in enumerate(parts)}
    return pandas.DataFrame(columns)
