"""One method on one stream with one seed."""

import functools
import os
import platform
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import checkpoint
from ..data.schema import Encoding
from ..data.stream import SCENARIOS, Stream
from ..effects.site import Patterns
from ..intake import own_tensor
from ..learner import Learner
from ..methods.method import Method
from ..methods.state import tensors_in
from ..models.net import BayesianNet
from ..models.targets import check_data
from ..settings import as_plain, check_choice, check_count
from .fingerprint import fingerprint
from .folder import claimed
from .result import Result
from .scores import Score, score

__all__ = ["CHECKPOINT", "PLOT", "RESULT", "check_run", "describe_run", "run"]

CHECKPOINT, RESULT, PLOT = "checkpoint.pt", "result.json", "accuracy.png"


def run(
    model: Any,
    method: Method,
    stream: Stream,
    seed: int = 0,
    *,
    score_on: str = "test",
    draws: int = 30,
    device: torch.device | str = "cpu",
    local: Patterns | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = False,
) -> Result:
    """Learn the tasks of `stream` in turn, and score all of them after each.

    Args:
        model: a `BayesianNet`, or your own Pyro model with the arguments `(x, y=None)`.
        score_on: "test", or "validation" for choosing settings.
        draws: posterior draws for each prediction.
        local: as for `Learner`.
        out: a folder for the result and for a checkpoint after each task. Repeating the run resumes from it.
    """
    check_run(model, method, stream, score_on)
    check_count("draws", draws)
    learner = Learner(model, method, seed, device=device, local=local, progress=progress)
    config = describe_run(model, method, stream) | {"seed": learner.seed, "score_on": score_on, "draws": draws}
    config |= {} if local is None else {"local": learner.local}
    if out is None:
        return _learn(learner, stream, config, None, None)
    folder = Path(out)
    with claimed(folder, config | {"fingerprint": fingerprint(model, stream)}, [CHECKPOINT, RESULT, PLOT]):
        if (folder / RESULT).exists():
            return Result.load(folder / RESULT)
        record = None
        if (folder / CHECKPOINT).exists():
            content = checkpoint.read(folder / CHECKPOINT, learner.device, method)
            learner, record = Learner.restore(content, model, method, device), content["extra"]
            learner.progress = progress
            if method.replays:
                learner.recall(stream.tasks[: len(learner.history)])
        result = _learn(learner, stream, config, record, folder / CHECKPOINT)
        result.save(folder / RESULT)
        return result


def describe_run(model: Any, method: Method, stream: Stream) -> dict[str, Any]:
    described = model.describe() if isinstance(model, BayesianNet) else as_plain(getattr(model, "func", model))
    return {"model": described, "method": method.describe(), "stream": as_plain(stream.config)}


def check_run(model: Any, method: Method, stream: Stream, score_on: str) -> None:
    """Refuse, before any training, a model, method and stream that do not fit together."""
    if not isinstance(stream, Stream) or not len(stream):
        raise ValueError(f"Expected a stream of tasks such as cl.streams.split(data), not {stream!r}.")
    if not isinstance(method, Method):
        raise ValueError(f"Expected a method such as cl.VCL(cl.MeanField()), not {method!r}.")
    check_choice("score_on", score_on, ["test", "validation"])
    if any(getattr(task, score_on) is None for task in stream):
        raise ValueError("The stream has no validation examples. Make it with validation=0.1, for instance.")
    method.check(model, len(stream))
    heads = model.network.heads if isinstance(model, BayesianNet) else 1
    if heads is not None and heads < stream.heads:
        raise ValueError(
            f"The stream has a head per task, {stream.heads} in all, and the model has {heads}. Give the model "
            f"heads={stream.heads}, or give the stream scenario='domain' or 'class'."
        )
    for task in stream if isinstance(model, BayesianNet) else []:
        for examples in (task.train, getattr(task, score_on)):
            check_data(model.network, Encoding(task.schema).inputs(examples.batch(slice(2))[0]), examples.y, task.head)


def _learn(
    learner: Learner, stream: Stream, config: dict[str, Any], record: dict[str, Any] | None, path: Path | None
) -> Result:
    is_network = isinstance(learner.model, BayesianNet)

    def scores(learner: Learner, full: bool = False) -> list[Score]:
        predictor = functools.cache(lambda head: learner.predictor(head, config["draws"]))
        read = (lambda x: x) if is_network else lambda x: own_tensor(x).to(learner.device)
        parts = [(task, getattr(task, config["score_on"])) for task in stream]
        return [score(predictor(task.head)(read(part.x)), part.y, task.scored, full) for task, part in parts]

    clock = time.perf_counter()
    if record is None:
        untrained = (
            [s.accuracy for s in scores(learner.primed(stream[0]))] if is_network else [float("nan")] * len(stream)
        )
        record = {"untrained": untrained, "rows": [], "seconds": 0.0}
    clock -= record["seconds"]
    for task in stream.tasks[len(learner.history) :]:
        learner.update(task)
        last = scores(learner, full=len(learner.history) == len(stream))
        record["rows"].append([s.accuracy for s in last])
        record |= {"last": [vars(s) for s in last], "seconds": time.perf_counter() - clock}
        if path:
            learner.save(path, record)

    last = [Score(**fields) for fields in record["last"]]
    versions = {name: version(name) for name in ("pyro-cl", "pyro-ppl", "torch")}
    return Result(
        accuracy_matrix=np.array(record["rows"]),
        untrained=np.array(record["untrained"]),
        nll=float(np.mean([s.nll for s in last])),
        bins=None if last[0].bins is None else np.array([s.bins for s in last]).sum(0),
        coverage=None if last[0].coverage is None else float(np.array([s.coverage for s in last]).mean()),
        scenario=SCENARIOS[stream.scenario],
        tasks=[task.name for task in stream],
        parameters=sum({t.data_ptr(): t.numel() for t in tensors_in(learner.state)}.values()),
        seconds=record["seconds"],
        config=config
        | {
            "resolved": [task["settings"] for task in learner.history],
            "device": str(learner.device),
            "threads": torch.get_num_threads(),
            "versions": versions | {"python": platform.python_version()},
        },
        logs=[task["log"] for task in learner.history],
    )
