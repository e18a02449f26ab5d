"""Pictures. Each function draws on `ax`, or on a new figure, and returns the Axes."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ..data.examples import as_tensor
from ..distributions.density import coordinate_density
from ..effects.posterior import Posterior
from ..learner import Learner
from .alpha import alpha_curve
from .result import Result

if TYPE_CHECKING:
    from .report import Report

__all__ = ["accuracy", "alpha", "bands", "elbo", "matrix", "reliability", "site"]

_MOST_NAMED_TASKS = 12


def accuracy(outcome: "Result | Report", ax: Axes | None = None) -> Axes:
    """For a result, each task's accuracy once it is learned. For a report, each method's mean with a 95% band."""
    ax = _axes(ax)
    if isinstance(outcome, Result):
        results, steps = [outcome], np.arange(1, len(outcome.tasks) + 1)
        for i, name in enumerate(outcome.tasks):
            label = _short(name) if len(steps) <= _MOST_NAMED_TASKS else None
            ax.plot(steps[i:], outcome.accuracy_matrix[i:, i], "o-", linewidth=1, markersize=3, alpha=0.8, label=label)
        ax.plot(steps, _so_far(outcome), "k-", linewidth=2.5, label="mean so far")
    else:
        import pandas

        from .report import half_width

        results = [result for own in outcome.results.values() for result in own.values()]
        for name, own in ((name, own) for name, own in outcome.results.items() if own):
            curves = pandas.DataFrame([_so_far(result) for result in own.values()])
            steps, mean, half = np.arange(1, curves.shape[1] + 1), curves.mean(), half_width(curves)
            (line,) = ax.plot(steps, mean, "o-", markersize=4, label=_text(name))
            ax.fill_between(
                steps, mean - half, np.minimum(mean + half, 1), color=line.get_color(), alpha=0.15, linewidth=0
            )
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if results:
        ax.set(xlabel="tasks learned", ylabel=_unit(results[0]), title=results[0].scenario)
        ax.legend(frameon=False, fontsize="small")
    return ax


def matrix(result: Result, ax: Axes | None = None) -> Axes:
    """R. Scores from before a task was learned are faint."""
    ax, scores = _axes(ax), result.accuracy_matrix
    learned = np.tri(len(scores), dtype=bool)
    low = min(0.9, max(0.0, np.nan_to_num(scores[learned]).min()))
    image = ax.imshow(scores, cmap="viridis", vmin=low, vmax=1, alpha=np.where(learned, 1.0, 0.12))
    if len(scores) <= _MOST_NAMED_TASKS:
        names = [_short(name) for name in result.tasks]
        ax.set_xticks(range(len(names)), names, rotation=45, ha="right", fontsize="small")
        ax.set_yticks(range(len(names)), names, fontsize="small")
    for (row, column), value in np.ndenumerate(scores) if len(scores) <= 6 else []:
        colour = "white" if learned[row, column] and value < (low + 1) / 2 else "black"
        ax.text(column, row, f"{value:.2f}", ha="center", va="center", color=colour, fontsize="small")
    ax.figure.colorbar(image, ax=ax, label=_unit(result))
    ax.set(xlabel="scored on", ylabel="after learning")
    return ax


def elbo(source: Result | Learner, ax: Axes | None = None) -> Axes:
    """The loss per example over the steps of every task and, for a Bayesian method, its two terms."""
    ax = _axes(ax)
    logs = source.logs if isinstance(source, Result) else [record["log"] for record in source.history]
    terms = {"loss": ("loss", 1), "log_likelihood": ("negative log likelihood", -1), "kl": ("KL, unweighted", 1)}
    for number, log in enumerate(logs):
        for colour, (key, (label, sign)) in enumerate(terms.items()):
            if log and key in log[0]:
                places, values = (
                    [number + row["step"] / log[-1]["step"] for row in log],
                    [sign * row[key] for row in log],
                )
                ax.plot(places, values, ".-", markersize=2, color=f"C{colour}", label=None if number else label)
    is_positive = all(np.min(np.asarray(line.get_ydata())) > 0 for line in ax.lines)
    ax.set_yscale("log" if is_positive else "symlog")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="tasks learned", ylabel="nats per example")
    if ax.lines:
        ax.legend(frameon=False, fontsize="small")
    return ax


def reliability(result: Result, ax: Axes | None = None) -> Axes:
    """Accuracy against confidence in the final predictions. A point's area follows its number of examples."""
    if result.bins is None:
        raise ValueError("A reliability diagram is for classification. For regression, see result.coverage.")
    ax, (count, confidence, right) = _axes(ax), result.bins[result.bins[:, 0] > 0].T
    ax.plot([0, 1], [0, 1], "--", color="grey", linewidth=1)
    ax.scatter(confidence / count, right / count, 12 + 250 * count / count.sum(), alpha=0.7, clip_on=False)
    title = f"calibration error {result.calibration_error:.3f}"
    ax.set(xlabel="confidence", ylabel="accuracy", xlim=(0, 1), ylim=(0, 1), title=title)
    return ax


def site(posteriors: Posterior | Iterable[Posterior], name: str, index: Any = (), ax: Axes | None = None) -> Axes:
    """The density of one coordinate of a site after each task. A mixture's weighted components are dotted."""
    import matplotlib

    ax = _axes(ax)
    posteriors = [posteriors] if isinstance(posteriors, Posterior) else list(posteriors)
    colours = matplotlib.colormaps["viridis"](np.linspace(0.85, 0, len(posteriors)))
    for number, (posterior, colour) in enumerate(zip(posteriors, colours, strict=True), 1):
        if name in posterior or number == len(posteriors):
            values, parts = coordinate_density(posterior[name], index)
            ax.plot(values, parts.sum(0), color=colour, label=f"after task {number}")
            for part in parts if len(parts) > 1 else []:
                ax.plot(values, part, ":", color=colour, linewidth=1)
    ax.set(xlabel=_text(name + (str(list(np.atleast_1d(index).tolist())) if index != () else "")), ylabel="density")
    ax.legend(frameon=False, fontsize="small")
    return ax


def bands(x: Any, prediction: Any, ax: Axes | None = None, intervals: Sequence[float] = (0.5, 0.9)) -> Axes:
    """A regression's predictive mean and central intervals along the one input `x`."""
    places = as_tensor(x, "x").flatten().cpu()
    if not hasattr(prediction, "interval") or prediction.mean.numel() != len(places):
        raise ValueError("bands needs a regression's prediction of one target, and one number of x for each row.")
    ax, order = _axes(ax), places.argsort()
    for probability in sorted(intervals, reverse=True):
        low, high = (end.flatten().cpu()[order] for end in prediction.interval(probability))
        ax.fill_between(
            places[order],
            low,
            high,
            color="C0",
            alpha=0.55 - 0.4 * probability,
            linewidth=0,
            label=f"{probability:.0%}",
        )
    ax.plot(places[order], prediction.mean.flatten().cpu()[order], color="C0", label="mean")
    ax.legend(frameon=False, fontsize="small")
    return ax


def alpha(learner: Learner, tasks: Any, ax: Axes | None = None, metric: str = "accuracy", **options: Any) -> Axes:
    """Each task's "accuracy" or "nll" as IMM's merge moves towards the newest network. See `alpha_curve`."""
    ax, curve = _axes(ax), alpha_curve(learner, tasks, **options)
    if metric not in ("accuracy", "nll"):
        raise ValueError(f"metric must be accuracy or nll, not {metric!r}.")
    for name, rows in curve.groupby("task", sort=False):
        ax.plot(rows["alpha"], rows[metric], linewidth=1, label=_text(str(name)))
    ax.plot(curve.groupby("alpha")[metric].mean(), "k-", linewidth=2.5, label="mean")
    ax.set(xlabel="alpha, the newest task's share", ylabel=metric)
    ax.legend(frameon=False, fontsize="small")
    return ax


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def _text(name: str) -> str:
    """A user's name as matplotlib must get it: dollars would start maths, and an underscore hides a legend entry."""
    return (" " if name.startswith("_") else "") + name.replace("$", r"\$")


def _short(name: str) -> str:
    return _text(name if len(name) <= 14 else name[:13] + "…")


def _so_far(result: Result) -> list[float]:
    return [row[: i + 1].mean() for i, row in enumerate(result.accuracy_matrix)]


def _unit(result: Result) -> str:
    return "R²" if result.bins is None else "accuracy"
