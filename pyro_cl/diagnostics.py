"""Checks on a sequential posterior: what the approximation has cost.

A task here is a tuple of the arguments for `Learner.update`, or a `Task`.
"""

import itertools
import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

import pandas
import torch
from torch import Tensor

from .data.stream import Task
from .distributions.closed_form import closed_divergence
from .distributions.joint import Joint
from .effects.isolation import seeded
from .effects.posterior import Posterior
from .effects.prior import Model
from .elbo.bound import BoundELBO
from .guides.guide import Guide
from .learner import Learner
from .methods.method import Method
from .settings import check_count

__all__ = ["bound_gap", "collapse", "order_sensitivity", "sequential_gap"]


def sequential_gap(
    model: Any, method: Method, tasks: Sequence[Any], together: tuple[Any, ...] | None = None, **options: Any
) -> pandas.DataFrame:
    """For each carried site, how far the sequential posterior is from one fit to all the data.

    `mean_gap` is the largest difference in means, in standard deviations of the joint fit. `sd_ratio_min`
    and `sd_ratio_max` are the extremes of sequential over joint standard deviation.

    Args:
        together: the arguments for all the data at once. By default the tasks' tensors are joined, which
            is wrong if each task numbers its own groups, so `local` sites need it.
        options: for `Learner`.
    """
    if together is None and options.get("local"):
        raise ValueError("Each task has its own local sites, so pass the arguments for all the data as together=.")
    sequential = _fit(model, method, tasks, options)
    joint = _fit(model, method, [_joined(tasks) if together is None else together], options)
    rows = {}
    for name in _carried(sequential):
        ours, theirs = sequential[name], joint[name]
        gap, ratio = (ours.mean - theirs.mean).abs() / theirs.stddev, ours.stddev / theirs.stddev
        rows[name] = gap.max().item(), ratio.min().item(), ratio.max().item()
    return _table(rows, ["mean_gap", "sd_ratio_min", "sd_ratio_max"])


def order_sensitivity(
    model: Any, method: Method, tasks: Sequence[Any], orders: int = 4, **options: Any
) -> pandas.DataFrame:
    """For each carried site, how much the posterior moves with the order of the tasks. An exact one does not.

    `mean_range` is the widest range of a coordinate's mean, in posterior standard deviations, and `sd_ratio`
    the largest ratio between two orders' standard deviations. The given order and its reverse come first.
    """
    check_count("orders", orders, least=2)
    forward, shuffler = tuple(range(len(tasks))), random.Random(0)
    chosen = dict.fromkeys([forward, forward[::-1]])
    while len(chosen) < min(orders, math.factorial(len(tasks))):
        chosen[tuple(shuffler.sample(forward, len(forward)))] = None
    posteriors = [_fit(model, method, [tasks[i] for i in order], options) for order in chosen]
    rows = {}
    for name in _carried(posteriors[0]):
        means, stddevs = (torch.stack([getattr(p[name], moment) for p in posteriors]) for moment in ("mean", "stddev"))
        spread = (means.amax(0) - means.amin(0)) / stddevs.mean(0)
        rows[name] = spread.max().item(), (stddevs.amax(0) / stddevs.amin(0)).max().item()
    return _table(rows, ["mean_range", "sd_ratio"])


def bound_gap(
    model: Model, guide: Guide, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None, draws: int = 1000
) -> pandas.DataFrame:
    """For each group of sites, the KL term that training uses, an estimate of the true KL, and their gap."""
    check_count("draws", draws, least=20)
    call, rounds = (tuple(args), kwargs or {}), 20
    with torch.no_grad(), seeded("bound gap"):
        tables = []
        for kl in ("bound", "sampled"):
            elbo = BoundELBO(draws // rounds, kl=kl)
            terms = [elbo.evaluate(model, guide, *call).divergences for _ in range(rounds)]
            tables.append(pandas.DataFrame([{name: term.item() for name, term in row.items()} for row in terms]))
    bound, sampled = tables
    columns = {"bound": bound.mean(), "true_kl": sampled.mean(), "gap": bound.mean() - sampled.mean()}
    return pandas.DataFrame(columns | {"standard_error": (bound - sampled).sem()}).rename_axis("site")


def collapse(posterior: Posterior) -> pandas.DataFrame:
    """For each gate, whether the mixture still is one.

    `effective_components` is exp(entropy) of the weights, and `separation` the smallest symmetrised KL between
    two components. For gates per weight, both are means over the weights. The weights have collapsed if one
    holds 99%, and the components if two are within 0.1 nats.
    """
    rows = {}
    for group in posterior.joint.groups():
        gate = group.gate
        if gate is None or len(gate.components) < 2:
            continue
        effective = (-(gate.weights * gate.log_weights).sum(0)).exp().mean().item()
        pairs = itertools.combinations(map(group.component, range(len(gate.components))), 2)
        separation = min(_symmetrised(a, b) for a, b in pairs) / gate.batch_shape.numel()
        largest = gate.weights.amax(0).mean().item()
        rows[" + ".join(group.names)] = effective, separation, largest >= 0.99, separation < 0.1
    if not rows:
        raise ValueError("The posterior has no mixture of two or more components.")
    return _table(rows, ["effective_components", "separation", "weights_collapsed", "components_collapsed"])


def _symmetrised(a: Joint, b: Joint) -> float:
    return float(closed_divergence(a, b, search=False).sum() + closed_divergence(b, a, search=False).sum()) / 2


def _fit(model: Any, method: Method, tasks: Sequence[Any], options: Mapping[str, Any]) -> Posterior:
    learner = Learner(model, method, **options)
    for task in tasks:
        learner.update(*(task if isinstance(task, tuple) else (task,)))
    return learner.posterior


def _carried(posterior: Posterior) -> list[str]:
    return [name for name in posterior if name not in (posterior.local or ())]


def _joined(tasks: Sequence[Any]) -> tuple[Any, ...]:
    calls = [(t.train.x, t.train.y, *([t.head] if t.head else [])) if isinstance(t, Task) else t for t in tasks]
    calls = [call if isinstance(call, tuple) else (call,) for call in calls]
    if len({len(call) for call in calls}) == 1:
        columns = list(zip(*calls, strict=True))
        is_rows = [isinstance(column[0], Tensor) and column[0].dim() > 0 for column in columns]
        if all(
            rows or all(value == column[0] for value in column) for rows, column in zip(is_rows, columns, strict=True)
        ):
            return tuple(
                torch.cat(column) if rows else column[0] for rows, column in zip(is_rows, columns, strict=True)
            )
    raise ValueError("The tasks differ in more than their rows, so pass the arguments for all the data as together=.")


def _table(rows: Mapping[str, Any], columns: list[str]) -> pandas.DataFrame:
    return pandas.DataFrame.from_dict(dict(rows), orient="index", columns=columns).rename_axis("site")
