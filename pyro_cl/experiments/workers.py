"""Running jobs one after another, in local processes, or on a Dask cluster. Each gets one thread."""

import pickle
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..data.stream import Stream
from ..methods.method import Method
from .result import Result
from .run import run

__all__ = ["Job", "Outcome", "execute"]

Outcome = Result | str
"""A result, or why there is none."""

Shared = tuple[Any, Mapping[int, Stream], Mapping[str, Any]]
"""What all jobs have in common: the model, the stream of each seed, and options for `run`."""

_ONE_AT_A_TIME = threading.Lock()
"""Seeds and Pyro's handler stack belong to the process, and a Dask worker may have several threads."""


@dataclass(frozen=True, eq=False)
class Job:
    method: Method
    seed: int
    score_on: str
    folder: Path | None


def execute(jobs: Sequence[Job], shared: Shared, workers: int, client: Any) -> Iterator[tuple[Job, Outcome]]:
    """Each job's outcome, as soon as it is known."""
    if client is not None and jobs:
        outcomes = _on_cluster(jobs, shared, client)
    elif workers > 1 and jobs:
        outcomes = _in_processes(jobs, shared, workers)
    else:
        outcomes = (_attempt(number, job, shared) for number, job in enumerate(jobs))
    return ((jobs[number], outcome) for number, outcome in outcomes)


def _attempt(number: int, job: Job, shared: Shared) -> tuple[int, Outcome]:
    with _alone():
        model, streams, options = shared
        try:
            return number, run(
                model, job.method, streams[job.seed], job.seed, score_on=job.score_on, out=job.folder, **options
            )
        except Exception as error:
            return number, f"{type(error).__name__}: {error}"


@contextmanager
def _alone() -> Iterator[None]:
    with _ONE_AT_A_TIME:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)


def _in_processes(jobs: Sequence[Job], shared: Shared, workers: int) -> Iterator[tuple[int, Outcome]]:
    import joblib
    from joblib.externals.loky.process_executor import TerminatedWorkerError

    def pool(numbers: Sequence[int]) -> Any:
        with joblib.parallel_config("loky", inner_max_num_threads=1):
            parallel = joblib.Parallel(workers, return_as="generator_unordered", batch_size=1, max_nbytes=None)
            return parallel(joblib.delayed(_attempt)(number, jobs[number], shared) for number in numbers)

    left = dict.fromkeys(range(len(jobs)))
    try:
        for number, outcome in pool(list(left)):
            del left[number]
            yield number, outcome
    except TerminatedWorkerError:
        # A dead worker takes the pool with it, and does not say whose job it had. Alone, each job shows.
        for number in left:
            try:
                yield from pool([number])
            except TerminatedWorkerError:
                yield number, "The worker process died, most likely because memory ran out."


def _on_cluster(jobs: Sequence[Job], shared: Shared, client: Any) -> Iterator[tuple[int, Outcome]]:
    import cloudpickle
    from distributed import WorkerPlugin, as_completed

    # A plugin reaches each worker once, new ones too. Scattered data would die with the worker that holds it.
    # It travels as bytes, so that the scheduler need not import what is in it.
    name, parcel = f"pyro-cl-{uuid.uuid4().hex}", WorkerPlugin()
    parcel.packed = cloudpickle.dumps((jobs, shared))  # type: ignore[attr-defined]
    client.register_plugin(parcel, name=name)
    futures = {client.submit(_attempt_remotely, name, number, pure=False): number for number in range(len(jobs))}
    try:
        for future in as_completed(futures):
            try:
                yield future.result()
            except Exception as error:
                yield futures[future], f"{type(error).__name__}: {error}"
    finally:
        client.cancel(list(futures))
        client.unregister_worker_plugin(name)


def _attempt_remotely(name: str, number: int) -> tuple[int, Outcome]:
    from distributed import get_worker

    parcel: Any = get_worker().plugins[name]
    with _ONE_AT_A_TIME:
        if not hasattr(parcel, "content"):
            parcel.content = pickle.loads(vars(parcel).pop("packed"))
    jobs, shared = parcel.content
    return _attempt(number, replace(jobs[number], folder=None), shared)  # The worker may not share our disk.
