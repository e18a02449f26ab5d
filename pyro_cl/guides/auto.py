"""A stock Pyro autoguide as a family."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import autoguide
from torch import Tensor, nn
from torch.distributions import Distribution

from ..distributions.gaussian import without_events
from .family import Block, Family, JointFamily

__all__ = ["Auto", "as_family"]


@dataclass(frozen=True)
class Auto(JointFamily):
    """The distribution that a Pyro autoguide class, or a `functools.partial` of one, gives all sites together.

    `Guide`, `VCL` and `Mixture` wrap such a class in this themselves. A stock class may be given by name.
    """

    guide: Callable[..., autoguide.AutoGuide] | str

    def __post_init__(self) -> None:
        if isinstance(self.guide, str):
            if not self.guide.startswith("Auto") or not hasattr(autoguide, self.guide):
                raise ValueError(f"Pyro has no autoguide called {self.guide!r}. Pass the class itself.")
            object.__setattr__(self, "guide", getattr(autoguide, self.guide))

    def build(self, block: Block) -> nn.Module:
        assert callable(self.guide)
        return _Wrapped(self.guide, block.loc.flatten())


def as_family(family: Any) -> Family:
    """`family` itself, or an autoguide class wrapped as one."""
    if isinstance(family, Family):
        return family
    maker = getattr(family, "func", family)
    if isinstance(maker, type) and issubclass(maker, autoguide.AutoGuide):
        return Auto(family)
    raise ValueError(
        f"Expected a family such as cl.MeanField(), or a Pyro autoguide class such as AutoNormal, not {family!r}."
    )


class _Wrapped(nn.Module):
    """Runs the autoguide on a stand-in model with one flat site, out of reach of the global parameter store."""

    def __init__(self, make: Callable[..., autoguide.AutoGuide], loc: Tensor) -> None:
        super().__init__()
        self.make = make
        self.register_buffer("start", loc.clone())
        self.start: Tensor

        def stand_in() -> None:
            pyro.sample("latent", dist.Normal(torch.zeros_like(loc), 1.0).to_event(1))

        with _apart():
            self.guide = make(stand_in, init_loc_fn=autoguide.init_to_value(values={"latent": self.start.clone()}))
        self.guide.eval()  # In training mode, Pyro warns of every frozen parameter.
        self()

    def forward(self) -> Distribution:
        is_frozen = any(not parameter.requires_grad for parameter in self.parameters())
        with _apart(), torch.set_grad_enabled(torch.is_grad_enabled() and not is_frozen):
            sites: Any = poutine.trace(self.guide).get_trace().nodes.values()
        self.requires_grad_(not is_frozen)  # `pyro.param` has switched every gradient on.
        samples = [site["fn"] for site in sites if site["type"] == "sample"]
        drawn = [fn for fn in samples if not isinstance(without_events(fn), dist.Delta)]
        if len(drawn) != 1:
            raise ValueError(f"{type(self.guide).__name__} has no distribution that could be the next prior.")
        return drawn[0]

    def __reduce__(self) -> tuple[Any, ...]:
        # Copying an autoguide directly damages the original.
        return _rebuild, (self.make, self.start, self.state_dict(), next(self.parameters()).requires_grad)


def _rebuild(make: Any, start: Tensor, state: dict[str, Tensor], trainable: bool) -> _Wrapped:
    module = _Wrapped(make, start)
    module.load_state_dict(state)
    return module.requires_grad_(trainable)


@contextlib.contextmanager
def _apart() -> Iterator[None]:
    with poutine.block(), pyro.get_param_store().scope(), torch.random.fork_rng(devices=[]):
        yield
