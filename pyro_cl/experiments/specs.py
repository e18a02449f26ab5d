"""Building streams, models and methods from plain names and numbers, for the command line and sweep files."""

import dataclasses
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..data import datasets, streams
from ..data.stream import Stream
from ..guides.auto import as_family
from ..guides.covariance import FullCovariance, LowRankCovariance
from ..guides.kronecker import Kronecker
from ..guides.mean_field import MeanField
from ..guides.mixture import Mixture
from ..guides.scales import FullScale, LowRankScale, NeuralScale
from ..methods.bagging import Bagging
from ..methods.coreset import Coreset
from ..methods.ewc import EWC
from ..methods.finetune import Finetune
from ..methods.imm import IMM
from ..methods.joint import Joint
from ..methods.lwf import LwF
from ..methods.method import Method
from ..methods.ucb import UCB
from ..methods.vcl import VCL
from ..models.likelihoods import Gaussian
from ..models.mlp import MLP, MultiHead
from ..models.net import BayesianNet
from ..settings import Settings, check_choice
from .networks import convnet, resnet_body

__all__ = ["DATA_KEYS", "MODEL_KEYS", "STREAM_KEYS", "build_method", "build_model", "settings_of", "stream_builder"]

_METHODS = {cls.__name__.lower(): cls for cls in (VCL, UCB, Finetune, EWC, LwF, IMM, Bagging, Joint)}
_SCALES = {"full": FullScale, "low-rank": LowRankScale, "neural": NeuralScale}
_FAMILIES = {
    "mean-field": MeanField,
    "mixture": Mixture,
    "kronecker": Kronecker,
    "full-covariance": FullCovariance,
    "low-rank-covariance": LowRankCovariance,
}
_NETS = {"mlp": ["hidden", "gain"], "convnet": ["hidden"], "resnet18": []}
_STREAMS = "split", "permuted", "overlapping", "disjoint", "rotated", "by-column"

DATA_KEYS = "data", "label", "regression", "ignore", "decimal", "image_size"
STREAM_KEYS = "stream", "tasks", "classes_per_task", "column", "order", "degrees", "scenario", "validation"
MODEL_KEYS = "net", "hidden", "gain", "prior_scale"


def stream_builder(spec: Mapping[str, Any]) -> Callable[[int], Stream]:
    """Loads the data once, and gives the stream for each seed."""
    options = dict(spec)
    kind = options.pop("stream", "by-column" if "column" in options else "split").replace("_", "-")
    check_choice("stream", kind, _STREAMS)
    if kind == "by-column" and "column" not in options:
        raise ValueError("A by-column stream needs the name of the column that gives each row's task (--column).")
    make = getattr(streams, kind.replace("-", "_"))
    loading = {key: options.pop(key) for key in DATA_KEYS if key in options}
    _refuse(options.keys() - inspect.signature(make).parameters.keys(), f"a {kind} stream")
    data = datasets.load(loading.pop("data", "digits"), **loading)
    return lambda seed: make(data, **{"seed": seed} | options)


def build_model(spec: Mapping[str, Any], stream: Stream) -> BayesianNet:
    """A network that fits `stream`. A "resnet18" takes it once `with_resnet_features` has been applied."""
    assert stream.outputs is not None
    kind = spec.get("net", "mlp")
    check_choice("net", kind, _NETS)
    _refuse(spec.keys() - {"net", "prior_scale", *_NETS[kind]}, f"the network {kind}")
    net: MultiHead
    if kind == "mlp":
        sizes = [stream.inputs, *spec.get("hidden", [256, 256]), stream.outputs]
        net = MLP(sizes, stream.heads, **({"gain": spec["gain"]} if "gain" in spec else {}))
    elif kind == "convnet":
        net = convnet(stream, spec.get("hidden", [16, 32, 64]))
    else:
        net = MultiHead(resnet_body(), 512, stream.outputs, stream.heads)
    likelihood = Gaussian(outputs=stream.outputs) if stream.is_regression else "categorical"
    pretrained = "body.*" if kind == "resnet18" else False
    return BayesianNet(net, likelihood, prior_scale=spec.get("prior_scale"), pretrained=pretrained)


def build_method(spec: Mapping[str, Any]) -> Method:
    """Each key goes to the method, family or scale that has such a setting. One that none has is refused."""
    options = dict(spec)
    method = _method(options)
    guide = (
        f" with the guide {spec.get('guide', 'mixture')}"
        if hasattr(getattr(method, "method", method), "family")
        else ""
    )
    _refuse(options, f"the method {spec.get('method', 'vcl')}{guide}")
    return method


def settings_of(spec: Mapping[str, Any]) -> set[str]:
    """The keys of `spec` that its method takes, and "guide" if it takes one."""
    left = {"guide": "mixture"} | dict(spec)
    _method(left)
    return {"guide", *spec} - left.keys()


def _method(options: dict[str, Any]) -> Method:
    """Removes the options that it uses."""
    coreset = {
        name: options.pop(key) for name, key in (("size", "coreset"), ("selection", "selection")) if key in options
    }
    name = options.pop("method", "vcl")
    kind = _find("method", name, _METHODS)
    family = {"family": _family(options.pop("guide", "mixture"), options)} if "family" in _fields(kind) else {}
    method = _make(kind, options, **family)
    if not isinstance(method, Method):
        raise ValueError(f"{name} is no method: it must be a subclass of cl.Method.")
    return Coreset(method, **coreset) if coreset else method


def _family(name: str, options: dict[str, Any]) -> Any:
    kind = _find("guide", name, _FAMILIES)
    parts = {}
    if kind is Mixture and "base" in options:
        parts["base"] = _family(options.pop("base"), options)
    elif "scale" in options and "scale" in _fields(kind):
        parts["scale"] = _make(_find("scale", options.pop("scale"), _SCALES), options)
    return as_family(_make(kind, options, **parts))


def _fields(kind: Any) -> list[str]:
    return (
        [field.name for field in dataclasses.fields(kind)]
        if isinstance(kind, type) and dataclasses.is_dataclass(kind)
        else []
    )


def _make(kind: Any, options: dict[str, Any], **parts: Any) -> Any:
    if not (isinstance(kind, type) and issubclass(kind, Settings)):
        return kind
    return kind(**{name: options.pop(name) for name in _fields(kind) if name in options and name not in parts}, **parts)


def _find(what: str, name: str, known: Mapping[str, Any]) -> Any:
    """One of ours, or the user's own at `module:Name`, `module.Name` or `path/to/file.py:Name`."""
    if name in known:
        return known[name]
    place, _, attribute = name.rpartition(":" if ":" in name else ".")
    if not place:
        raise ValueError(f"Unknown {what} {name!r}. Choose one of {', '.join(known)}, or give file.py:Name.")
    folder = Path(place).parent if place.endswith(".py") else Path()
    # Worker processes inherit the search path, and so can import it too.
    sys.path.append(str(folder.resolve()))
    try:
        module = importlib.import_module(Path(place).stem if place.endswith(".py") else place)
        if place.endswith(".py") and Path(module.__file__ or "").resolve() != Path(place).resolve():
            raise ImportError("an installed module has that name, so rename the file")
        return getattr(module, attribute)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"The {what} {name!r} cannot be imported: {error}.") from error


def _refuse(unknown: Any, owner: str) -> None:
    if unknown:
        raise ValueError(f"{min(unknown)} is no setting of {owner}.")
