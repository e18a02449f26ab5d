"""Methods x seeds x grids of settings, on the same streams."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ..data.stream import Stream
from ..methods.method import Method
from ..settings import check_choice, check_count
from .fingerprint import fingerprint
from .folder import claimed
from .report import OUTPUTS, Candidate, Report
from .result import Result
from .run import RESULT, check_run, describe_run
from .workers import Job, Outcome, execute

__all__ = ["compare", "grid", "run_folder"]


def grid(method: Method, **axes: Iterable[Any]) -> list[Method]:
    """`method` with every combination of the given settings, for `compare` to choose among.

    >>> import pyro_cl as cl
    >>> len(grid(cl.EWC(), strength=[10, 100, 1000], lr=[1e-3, 3e-3]))
    6
    """
    if unknown := axes.keys() - {field.name for field in dataclasses.fields(method)}:
        raise ValueError(f"{min(unknown)} is no setting of {type(method).__name__}.")
    combinations = itertools.product(*axes.values())
    return [dataclasses.replace(method, **dict(zip(axes, values, strict=True))) for values in combinations]


def compare(
    model: Any,
    methods: Mapping[str, Method | Sequence[Method]],
    stream: Stream | Callable[[int], Stream],
    seeds: int | Sequence[int] = 5,
    *,
    baseline: str | None = None,
    workers: int = 1,
    client: Any = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = False,
    **options: Any,
) -> Report:
    """Run every method with every seed, each on one thread. A run that fails is reported, and the rest go on.

    Args:
        methods: by name. Where a name has several, as from `grid`, the one with the best mean ACC on the
            validation examples is chosen, and only it sees the test examples.
        stream: or a function that gives each seed's stream.
        baseline: the name that paired differences are taken from. By default, the first.
        workers: how many local processes to use.
        client: a `dask.distributed.Client`, to run on its cluster instead.
        out: a folder for every result and the report. Repeating the call resumes from it.
        options: `draws`, `device` and `local`, as for `run`.
    """
    candidates = {str(name): list(m) if isinstance(m, Sequence) else [m] for name, m in dict(methods).items()}
    if not candidates or not all(candidates.values()):
        raise ValueError("Give at least one method, as in {'VCL': cl.VCL()}.")
    seeds = _seeds(seeds)
    check_count("workers", workers)
    check_choice("baseline", baseline, candidates)
    if unknown := options.keys() - {"draws", "device", "local"}:
        raise TypeError(f"compare() got an unexpected keyword argument {min(unknown)!r}")
    streams = {seed: stream(seed) if callable(stream) else stream for seed in seeds}
    first = streams[seeds[0]]
    for own in candidates.values():
        for method in own:
            check_run(model, method, first, "validation" if len(own) > 1 else "test")

    folder = None if out is None else Path(out)
    described = {name: [method.describe() for method in own] for name, own in candidates.items()}
    experiment = describe_run(model, next(iter(candidates.values()))[0], first) | {"method": described}
    experiment |= {
        "order": list(candidates),
        "seeds": seeds,
        "draws": options.get("draws"),
        "local": options.get("local"),
    }
    claim = (
        contextlib.nullcontext()
        if folder is None
        else claimed(folder, experiment | {"fingerprint": fingerprint(model, first)}, [*OUTPUTS, "runs"])
    )
    with claim:
        runner = _Runner(candidates, seeds, folder, (model, streams, options), workers, client, progress)
        tried = runner.outcomes(
            [(n, i) for n, own in candidates.items() if len(own) > 1 for i in range(len(own))], "validation"
        )
        chosen = {
            name: max(range(len(own)), key=lambda i: _merit(tried.get((name, i)))) for name, own in candidates.items()
        }
        tested = runner.outcomes(list(chosen.items()), "test")
        selection = [
            Candidate(name, described[name][i], outcomes, i == chosen[name]) for (name, i), outcomes in tried.items()
        ]
        report = Report({name: outcomes for (name, _), outcomes in tested.items()}, selection, baseline)
        if folder:
            report.save(folder)
    return report


def run_folder(out: Path, method: int, setting: int, seed: int, score_on: str) -> Path:
    """Where one run of a comparison is kept. It goes by numbers, so that a user's name never becomes a path."""
    return out / "runs" / f"method-{method}-setting-{setting}-seed-{seed}-{score_on}"


def _seeds(seeds: Any) -> list[int]:
    if isinstance(seeds, Integral):
        check_count("seeds", seeds)
        return list(range(int(seeds)))
    for seed in seeds:
        check_count("each seed", seed, least=0)
    if not len(seeds) or len(set(seeds)) < len(seeds):
        raise ValueError(f"seeds must be a count, or a list of different seeds, not {seeds!r}.")
    return [int(seed) for seed in seeds]


def _merit(outcomes: Mapping[int, Outcome] | None) -> tuple[int, float]:
    """Settings that fail on some seed rank below all that do not."""
    scores = [o.acc for o in (outcomes or {}).values() if isinstance(o, Result) and np.isfinite(o.acc)]
    return len(scores), float(np.mean(scores)) if scores else 0.0


@dataclasses.dataclass
class _Runner:
    candidates: Mapping[str, Sequence[Method]]
    seeds: Sequence[int]
    folder: Path | None
    shared: Any
    workers: int
    client: Any
    progress: bool

    def outcomes(self, keys: Sequence[tuple[str, int]], score_on: str) -> dict[tuple[str, int], dict[int, Outcome]]:
        """For each name and candidate's number, the outcome of each seed. Those on disk are not run again."""
        jobs = {key: [self._job(*key, seed, score_on) for seed in self.seeds] for key in keys}
        every = [job for own in jobs.values() for job in own]
        known: dict[Job, Outcome] = {
            j: Result.load(j.folder / RESULT) for j in every if j.folder and (j.folder / RESULT).exists()
        }
        left = [job for job in every if job not in known]
        finished = execute(left, self.shared, self.workers, self.client)
        for job, outcome in tqdm(
            finished, score_on, len(left), leave=False, unit="run", disable=not (self.progress and left)
        ):
            known[job] = outcome
            if job.folder and isinstance(outcome, Result) and not (job.folder / RESULT).exists():
                job.folder.mkdir(parents=True, exist_ok=True)
                outcome.save(job.folder / RESULT)
        return {key: {job.seed: known[job] for job in own} for key, own in jobs.items()}

    def _job(self, name: str, number: int, seed: int, score_on: str) -> Job:
        place = self.folder and run_folder(self.folder, list(self.candidates).index(name), number, seed, score_on)
        return Job(self.candidates[name][number], seed, score_on, place)
