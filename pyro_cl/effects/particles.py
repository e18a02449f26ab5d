"""Running a model once per draw of its latents."""

import warnings
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ..distributions.joint import Joint
from .deferred import can_defer, defer
from .site import Site
from .stand_in import ReusedWeight

__all__ = ["Particles"]

Run = Callable[[dict[str, Tensor]], tuple[Tensor, ...]]


class Particles:
    """Maps a function of the latents over draws, and learns which short cuts the model allows.

    With `fast`, the draws go through the model together under `vmap`, and layers draw their outputs in place
    of their weights. Without it, or where the model refuses, a plain loop draws every weight.
    """

    def __init__(self, fast: bool = True, training: bool = True) -> None:
        self.fast, self.training = fast, training
        self.vectorise = fast
        self.is_proven = False
        self.reused: set[str] = set()

    def map(
        self, run: Run, joint: Joint, sites: Mapping[str, Site], count: int, balanced: bool = False
    ) -> tuple[Tensor, ...]:
        """The results of `run` at `count` draws from a joint without gates, each stacked."""
        while True:
            try:
                return self._map(run, joint, sites, count, balanced)
            except ReusedWeight as weight:
                self.reused.update(weight.args)

    def _map(self, run: Run, joint: Joint, sites: Mapping[str, Site], count: int, balanced: bool) -> tuple[Tensor, ...]:
        def is_deferred(name: str) -> bool:
            return self.fast and sites[name].layer is not None and name not in self.reused

        deferred = [factor for factor in joint.factors if can_defer(factor) and all(map(is_deferred, factor.shapes))]
        draws = Joint(factor for factor in joint.factors if factor not in deferred).sample(count, balanced)

        def particle(values: dict[str, Tensor], *_: Tensor) -> tuple[Tensor, ...]:
            return run(values | defer(deferred, self.training))

        def together() -> tuple[Tensor, ...]:
            # The last argument gives `vmap` its size when every site is deferred.
            return torch.vmap(particle, randomness="different")(draws, torch.empty(count))

        def loop(count: int) -> tuple[Tensor, ...]:
            results = [particle({name: draw[i] for name, draw in draws.items()}) for i in range(count)]
            return tuple(torch.stack(column) for column in zip(*results, strict=True))

        # `vmap` would turn a convolution into a grouped one, which on a CPU is several times slower than a loop.
        has_kernels = any(len(shape) > 2 for factor in deferred for shape in factor.shapes.values())
        if count == 1 or has_kernels or not self.vectorise:
            return loop(count)
        try:
            if self.is_proven:
                return together()
            with torch.no_grad():
                loop(1)  # A `pyro.param` must not be created under `vmap`.
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "There is a performance drop")
                results = together()
            self.is_proven = True
            return results
        except (RuntimeError, ValueError, UserWarning):
            results = loop(count)  # An error that is the model's own comes up again here.
            self.vectorise = False
            return results
