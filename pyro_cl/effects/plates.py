"""The base of handlers that hand a model the part of a site that its plates have subsampled."""

from typing import Any

from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Size, Tensor

from .site import Site

__all__ = ["Message", "SiteHandler", "Subsample", "select"]

Message = Any
"""Pyro's message dictionary, whose declared type makes every entry optional."""

Subsample = list[tuple[int, Tensor]]
"""Pairs of a dimension of a site's unconstrained value, counted from the right, and the indices kept on it."""


def select(value: Tensor, subsample: Subsample) -> Tensor:
    for dim, index in subsample:
        value = value.index_select(dim, index.to(value.device))
    return value


class SiteHandler(Messenger):
    """Sorts sample statements into latent and observed ones, and keeps track of subsampled plates."""

    def __init__(self) -> None:
        super().__init__()
        self.indices: dict[str, Tensor | None] = {}

    def latent(self, msg: Message) -> None:
        """Handle a site that is not observed."""

    def observed(self, msg: Message) -> None:
        """Handle an observed site."""

    def _pyro_sample(self, msg: Message) -> None:
        if site_is_subsample(msg):
            self.indices[msg["name"]] = msg["value"]
        elif msg["is_observed"]:
            self.observed(msg)
        else:
            self.latent(msg)

    def _pyro_post_sample(self, msg: Message) -> None:
        if site_is_subsample(msg) and len(msg["value"]) < msg["fn"].size:
            self.indices[msg["name"]] = msg["value"]

    def subsample(self, msg: Message, site: Site) -> Subsample:
        """Which part of `site` the statement asks for. Refuses a statement of another shape."""
        offset = len(site.shape) - site.batch_dims
        frames = [frame for frame in msg["cond_indep_stack"] if frame.vectorized]
        subsample = [(f.dim - offset, index) for f in frames if (index := self.indices.get(f.name)) is not None]
        asked, known = self.full_shape(msg), Size(site.transform.forward_shape(site.shape))
        # A vectorised parent gives its child's prior extra dimensions on the left.
        if asked[len(asked) - len(known) :] != known:
            raise ValueError(
                f"Site {site.name!r} has shape {tuple(asked)} here, but was fitted with shape {tuple(known)}. "
                f"If it belongs to one task's data, name it in local=[{site.name!r}] and build a guide for each task."
            )
        return subsample

    def full_shape(self, msg: Message) -> Size:
        """The shape of the statement's value, with subsampled plates at their full size."""
        batch = list(msg["fn"].batch_shape)
        for frame in msg["cond_indep_stack"]:
            if frame.vectorized and self.indices.get(frame.name) is not None:
                batch[frame.dim] = frame.full_size
        return Size(batch) + msg["fn"].event_shape
