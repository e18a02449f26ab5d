"""Telling models apart, and rebuilding the simplest of them, from plain data."""

from collections.abc import Mapping
from typing import Any

from .likelihoods import NAMED, Gaussian
from .mlp import MLP
from .net import BayesianNet

__all__ = ["check_same_model", "from_recipe", "recipe", "signature"]


def signature(model: Any) -> dict[str, Any]:
    """What must match for a stored state to mean the same under `model`. Heads may be added."""
    if not isinstance(model, BayesianNet):
        return {"kind": "Pyro model", "name": getattr(getattr(model, "func", model), "__name__", type(model).__name__)}
    shapes = {f"shape of {name}": list(tensor.shape) for name, tensor in model.network.tensors().items()}
    layers = {f"layer {name}": type(layer).__name__ for name, layer in model.net.named_modules() if name}
    settings = {name: value for name, value in model.describe().items() if name != "net"}
    return {"kind": "BayesianNet"} | shapes | layers | settings


def check_same_model(stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    added = [key for key in given if key not in stored and " heads." not in key]
    for key in [*stored, *added]:
        if stored.get(key) != given.get(key):
            raise ValueError(
                f"The checkpoint is of a different model: its {key} is {stored.get(key)}, not {given.get(key)}."
            )


def recipe(model: Any) -> dict[str, Any] | None:
    """How to build `model` again, if it is a plain `MLP` with one of our likelihoods."""
    if not isinstance(model, BayesianNet) or type(model.net) is not MLP or not model.net.is_plain:
        return None
    likelihood = model.network.likelihood
    kind = next((name for name, known in NAMED.items() if type(likelihood) is known), None)
    if kind is None or any(model.patterns[role] for role in ("pretrained", "frozen")):
        return None
    noise = {"noise": likelihood.noise, "outputs": likelihood.outputs} if isinstance(likelihood, Gaussian) else {}
    net = {"sizes": model.net.sizes, "heads": len(model.net.heads), "dropout": model.net.dropout}
    return {"net": net, "likelihood": kind, "noise": noise, "prior_scale": model.prior_scale} | model.patterns


def from_recipe(recipe: Mapping[str, Any]) -> BayesianNet:
    roles = {name: recipe[name] for name in ("prior_scale", "bayesian", "point")}
    return BayesianNet(MLP(**recipe["net"]), NAMED[recipe["likelihood"]](**recipe["noise"]), **roles)
