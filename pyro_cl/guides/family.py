"""The interface of a guide family."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from torch.distributions import Distribution

from ..distributions.precision import as_matrix
from ..effects.site import Site
from ..settings import Settings

__all__ = ["Block", "Family", "JointFamily"]


@dataclass(frozen=True, eq=False)
class Block:
    """The sites that one module covers, and where it starts. Everything is in unconstrained space.

    The tensors have the site's shape or, for several sites, are their flat values joined.

    Attributes:
        loc, scale: the mean and standard deviation to start from. Clone them for parameters.
        spread: how far apart the components of a mixture may start.
        previous: the last task's posterior over these sites, if it covered them as one block too.
        fits: `fits(count, laplace)` gives the stacked means of separate fits and, with `laplace`, their
            standard deviations too. Only a first task has it.
        redraw: for a network's weights, gives an independent `loc`.
    """

    sites: tuple[Site, ...]
    loc: Tensor
    scale: Tensor
    spread: Tensor
    previous: Distribution | None = None
    fits: Callable[[int, bool], list[Tensor]] | None = None
    redraw: Callable[[], Tensor] | None = None

    def matrix(self, value: Tensor) -> Tensor:
        """One of the block's tensors for a layer: a row for each output, with the bias as a last column."""
        parts = value.flatten().split([site.shape.numel() for site in self.sites])
        return as_matrix([part.view(site.shape) for part, site in zip(parts, self.sites, strict=True)])


class Family(Settings):
    """A kind of variational distribution. A subclass is a frozen dataclass that defines `build`."""

    def build(self, block: Block) -> nn.Module:
        """A module whose `forward()` returns a distribution, with `rsample`, over the block's value."""
        raise NotImplementedError(f"{type(self).__name__} must define build(block).")

    def partition(self, sites: Sequence[Site]) -> list[tuple[Site, ...]]:
        """Which sites share a block. By default each has its own."""
        return [(site,) for site in sites]

    def tie(self, modules: Sequence[nn.Module]) -> None:
        """Share parameters among the modules of one guide. By default they share none."""


class JointFamily(Family):
    """A family with one block over all the sites of a model."""

    def partition(self, sites: Sequence[Site]) -> list[tuple[Site, ...]]:
        return [tuple(sites)]
