"""Checking data against a network and its likelihood."""

import torch
from torch import Tensor
from torch.distributions import Distribution

from .network import Network

__all__ = ["aligned", "check_data", "check_targets"]


def aligned(y: Tensor, distribution: Distribution, outputs: Tensor, particle_dims: int = 0) -> Tensor:
    """`y` in the shape that the likelihood expects. Broadcasting it instead would score the wrong pairs."""
    shape = (distribution.batch_shape + distribution.event_shape)[particle_dims:]
    if y.shape != shape:
        if [n for n in y.shape if n != 1] != [n for n in shape if n != 1]:
            raise ValueError(
                f"y has shape {tuple(y.shape)}, but the network and its likelihood expect {tuple(shape)}. "
                "Give one target for each row of x, and classes as numbers, not one-hot rows."
            )
        y = y.reshape(shape)
    is_class = isinstance(distribution, torch.distributions.Categorical)
    return y.to(outputs.device, y.dtype if is_class else outputs.dtype)


def check_data(network: Network, first_rows: Tensor, y: Tensor | None, head: int) -> None:
    """Refuse inputs that the network cannot take, and any of a task's targets that its likelihood cannot."""
    weights = {name: tensor.clone() for name, tensor in network.tensors().items()}
    x = network.inputs(first_rows, next(iter(weights.values())))
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            outputs = network.outputs(weights, x, head)
    except (RuntimeError, IndexError) as error:
        raise ValueError(f"The network cannot take rows of x with the shape {tuple(x.shape[1:])}: {error}") from error
    if outputs.shape[:1] != x.shape[:1]:
        raise ValueError(f"The network gave outputs of shape {tuple(outputs.shape)} for {len(x)} rows of x.")
    if y is not None:
        distribution = network.distribution(weights, outputs[:1].expand(len(y), *outputs.shape[1:]))
        check_targets(aligned(y, distribution, outputs), distribution)


def check_targets(y: Tensor, distribution: Distribution) -> None:
    if y.is_floating_point() and not y.isfinite().all():
        raise ValueError("y holds NaN or infinity. Remove those rows, or fill them in.")
    if isinstance(distribution, torch.distributions.Categorical):
        classes = distribution.logits.shape[-1]
        wrong = (y < 0) | (y >= classes) | (y != y.long())
        advice = f"the network has {classes} outputs, so labels must be whole numbers from 0 to {classes - 1}"
    else:
        assert distribution.support is not None
        wrong = ~distribution.support.check(y)
        advice = f"that is outside the support of the {type(distribution).__name__} likelihood"
    if wrong.any():
        raise ValueError(f"y holds the label {y[wrong].flatten()[0].item():g}, which is out of range: {advice}.")
