"""Scoring a prediction against a task's targets."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..models.prediction import ClassPrediction, Prediction

__all__ = ["Score", "calibration_error", "score"]

_BINS = 15


@dataclass(frozen=True)
class Score:
    """How one task's examples were predicted.

    Attributes:
        accuracy: the fraction that is right or, in regression, R^2.
        bins: for each of 15 equal bins of confidence, the count, the sum of confidence and the number right.
        coverage: in regression, the fraction inside the central 90% interval.
    """

    accuracy: float
    nll: float
    bins: list[list[float]] | None = None
    coverage: float | None = None


def score(prediction: Prediction, y: Tensor, among: Sequence[int] | None = None, full: bool = True) -> Score:
    """Score among the given classes alone, if any. Without `full`, a regression's slow coverage is left out."""
    if isinstance(prediction, ClassPrediction):
        return _score_classes(prediction, y.to(prediction.log_probs.device), among)
    y = y.to(prediction.mean).reshape(prediction.mean.shape)
    spread = (y - y.mean(0)).square().sum()
    explained = 1 - (y - prediction.mean).square().sum() / spread if spread > 0 else torch.tensor(torch.nan)
    coverage = None
    if full:
        low, high = prediction.interval(0.9)
        coverage = ((low <= y) & (y <= high)).float().mean().item()
    return Score(explained.item(), -prediction.log_prob(y).mean().item(), coverage=coverage)


def _score_classes(prediction: ClassPrediction, y: Tensor, among: Sequence[int] | None) -> Score:
    log_probs = prediction.log_probs.flatten(0, -2)
    if among is not None:
        masked = torch.full_like(log_probs, -torch.inf)
        masked[:, list(among)] = log_probs[:, list(among)]
        log_probs = masked.log_softmax(-1)
    y = y.long().flatten()
    top, guess = log_probs.max(-1)
    confidence, right = top.exp().double().cpu().numpy(), (guess == y).cpu().numpy()
    which = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    bins = np.stack([np.bincount(which, weights, _BINS) for weights in (None, confidence, right)], 1)
    return Score(float(right.mean()), -log_probs.gather(1, y[:, None]).mean().item(), bins.tolist())


def calibration_error(bins: np.ndarray) -> float:
    """The gap between confidence and accuracy, averaged over bins by their counts."""
    return float(np.abs(bins[:, 1] - bins[:, 2]).sum() / bins[:, 0].sum())
