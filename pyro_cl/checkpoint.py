"""Checkpoints: one file of tensors and plain data, which loads without running any code."""

import io
import os
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import torch
from pyro.distributions import constraints
from torch import Tensor

from .effects.nested import replace_instances
from .effects.posterior import Fit, Posterior
from .effects.site import Site
from .guides.family import Block
from .settings import from_plain, is_described

__all__ = ["FORMAT", "available", "read", "write", "write_atomically"]

FORMAT = 1
_MARK = "pyro-cl"
_BOUNDED = "greater_than", "greater_than_eq", "less_than", "interval", "half_open_interval"


def write(path: str | os.PathLike[str], content: dict[str, Any]) -> None:
    plain = replace_instances(replace_instances(content, Posterior, _store_posterior), Tensor, _compact)
    buffer = io.BytesIO()
    torch.save({"library": _MARK, "format": FORMAT} | plain, buffer)
    try:
        torch.load(io.BytesIO(buffer.getbuffer()), weights_only=True, map_location="meta")
    except Exception as error:
        raise ValueError("The state holds something other than tensors, posteriors and plain data.") from error
    write_atomically(Path(path), buffer.getbuffer())


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Replace `path` in one step, so that a crash or a full disk leaves the old file whole."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as scratch:
            with Path(scratch, "file").open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            Path(scratch, "file").replace(path)
    except OSError as error:
        raise OSError(error.errno, f"Could not write {path}: {error.strerror}. Any earlier file is intact.") from error


def read(path: str | os.PathLike[str], device: torch.device | str = "cpu", method: Any = None) -> dict[str, Any]:
    """A checkpoint's content. The family of `method`, if given, stands in for a stored family that equals it."""
    with Path(path).open("rb") as file:
        try:
            # torch.load does not verify the archive's checksums.
            if zipfile.ZipFile(file).testzip():
                raise zipfile.BadZipFile
            file.seek(0)
            content = torch.load(file, weights_only=True, map_location=device)
        except Exception as error:
            raise ValueError(f"{path} is cut short, damaged, or not a pyro-cl checkpoint.") from error
    if not isinstance(content, dict) or content.get("library") != _MARK:
        raise ValueError(f"{path} is not a pyro-cl checkpoint.")
    if content["format"] > FORMAT:
        raise ValueError(f"{path} has format {content['format']}, and this pyro-cl reads up to {FORMAT}. Upgrade it.")
    return _restore(content, getattr(getattr(method, "method", method), "family", None))


def available(name: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"The device {name!r} is not available here. Use 'cpu'.") from error


def _compact(tensor: Tensor) -> Tensor:
    # A view would take the whole of its storage into the file, and that could be a data set.
    is_view = tensor.untyped_storage().nbytes() > tensor.numel() * tensor.element_size()
    return tensor.detach().to("cpu", copy=is_view)


def _store_posterior(posterior: Posterior) -> dict[str, Any]:
    fits = [
        {
            "sites": [_store_site(site) for site in fit.sites],
            "family": fit.family.describe(),
            "module": dict(fit.module.state_dict()),
        }
        for fit in posterior.fits
    ]
    return {"posterior fits": fits, "local": posterior.local}


def _store_site(site: Site) -> dict[str, Any]:
    fields = {"name": site.name, "batch_dims": site.batch_dims, "plates": site.plates, "layer": site.layer}
    return fields | {"shape": tuple(site.shape), "support": _store_support(site.support)}


def _store_support(support: Any) -> list[Any]:
    if isinstance(support, constraints.independent):
        return ["independent", _store_support(support.base_constraint), support.reinterpreted_batch_ndims]
    for name in _BOUNDED:
        if isinstance(support, getattr(constraints, name)):
            return [name, *(getattr(support, end) for end in ("lower_bound", "upper_bound") if hasattr(support, end))]
    for name, known in vars(constraints).items():
        if type(known) is type(support) and not vars(support):
            return [name]
    raise ValueError(f"A checkpoint cannot hold the custom support {support}.")


def _restore_support(name: str, *arguments: Any) -> Any:
    if name == "independent":
        return constraints.independent(_restore_support(*arguments[0]), arguments[1])
    return getattr(constraints, name)(*arguments) if name in _BOUNDED else getattr(constraints, name)


def _restore(value: Any, family: Any) -> Any:
    if isinstance(value, dict) and "posterior fits" in value:
        return Posterior([_restore_fit(fit, family) for fit in value["posterior fits"]], value["local"])
    if isinstance(value, dict):
        return {key: _restore(item, family) for key, item in value.items()}
    return type(value)(_restore(item, family) for item in value) if isinstance(value, list | tuple) else value


def _restore_fit(stored: dict[str, Any], family: Any) -> Fit:
    if family is None or not is_described(family, stored["family"]):
        family = from_plain(stored["family"])
    sites = tuple(
        Site(**site | {"shape": torch.Size(site["shape"]), "support": _restore_support(*site["support"])})
        for site in stored["sites"]
    )
    shape = sites[0].shape if len(sites) == 1 else (sum(site.shape.numel() for site in sites),)
    tensors = [value for value in stored["module"].values() if isinstance(value, Tensor)]
    ones = max(tensors, key=lambda tensor: (tensor.is_floating_point(), tensor.numel())).new_ones(shape)
    with torch.random.fork_rng(devices=[]):
        module = family.build(Block(sites, 0 * ones, ones, ones))
    module.load_state_dict(stored["module"])
    return Fit(sites, family, module.requires_grad_(False))
