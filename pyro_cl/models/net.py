"""A plain network as a Pyro model."""

import copy
import math
import uuid
from collections.abc import Mapping
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor, nn
from torch.distributions import Distribution

from ..distributions.diagonal import DiagonalNormal
from ..effects.curvature import MEASURING
from ..effects.site import HINT, Hint, Patterns, Site, matching
from ..effects.stand_in import StandIn
from ..settings import as_plain, check_number
from .likelihoods import Likelihood, as_likelihood
from .network import LIKELIHOOD, NOISE, Network, Weights
from .targets import aligned, check_targets

__all__ = ["BayesianNet"]

_LIKELIHOOD_PRIOR_SCALE = 1.0


class BayesianNet:
    """Turns `net` into a Pyro model with a site for each parameter, without changing it.

    Call it as `model(x, y, head=, size=)`. It observes `y` at the site "obs" and returns the network's outputs.

    Args:
        likelihood: "categorical", "bernoulli", "gaussian", "poisson", or a callable from outputs to a distribution.
        prior_scale: the standard deviation of the first prior, which is Gaussian. By default it is
            1 / sqrt(inputs) for a matrix, a kernel or a layer's bias, and 1 for any other vector.
        pretrained: `True`, or patterns of parameters, to start from the network's values and centre the first
            prior on them. Other parameters have a prior centred on 0, and each seed redraws their start.
        bayesian: patterns of the parameters that get a posterior. By default all do, but for a Gaussian
            likelihood's noise. The rest are point estimates.
        point: patterns of parameters to train as point estimates.
        frozen: patterns of parameters to leave alone, beside those that do not require a gradient.

    Attributes:
        values: the model's own copy of the network's tensors, where point estimates and statistics are learned.
        learns_statistics: whether training updates BatchNorm's statistics. No KL covers them, so a `Learner`
            learns them on the first task only, and a pretrained network keeps its own.
    """

    def __init__(
        self,
        net: nn.Module,
        likelihood: str | Likelihood = "categorical",
        *,
        prior_scale: float | None = None,
        pretrained: bool | Patterns = False,
        bayesian: Patterns | None = None,
        point: Patterns = (),
        frozen: Patterns = (),
    ) -> None:
        check_number("prior_scale", prior_scale)
        self.network = Network(net, as_likelihood(likelihood))
        self.prior_scale = prior_scale
        patterns = {"pretrained": "*" if pretrained is True else pretrained or (), "point": point, "frozen": frozen}
        patterns["bayesian"] = "*" if bayesian is None else bayesian
        self.patterns = {role: [given] if isinstance(given, str) else list(given) for role, given in patterns.items()}
        self.learns_statistics = not pretrained
        self.values: Weights = {}
        self.prefix = f"net-{uuid.uuid4().hex[:12]}"
        self._assign_roles()

    @property
    def net(self) -> nn.Module:
        return self.network.module

    def _assign_roles(self) -> None:
        parameters = self.network.parameters()
        if not parameters:
            raise ValueError("The network has no parameters.")
        chosen = {role: set(matching(given, parameters, "parameter")) for role, given in self.patterns.items()}
        self._pretrained = chosen["pretrained"]
        self._frozen = chosen["frozen"] | {name for name, p in parameters.items() if not p.requires_grad}
        self._trainable = [name for name in parameters if name not in self._frozen]
        self._bayesian = chosen["bayesian"] - chosen["point"] - self._frozen - {NOISE}
        self._layers, self._heads = self.network.layers(), self.network.heads
        self._statements: dict[int, dict[str, tuple[Any, Hint]]] = {}
        self._points: dict[int, list[str]] = {}

    def trainable(self, head: int | None = None) -> list[str]:
        """The parameters that are not frozen: those that a task with this head uses, or all of them."""
        if self._heads != self.network.heads:  # The user has added a head.
            self._assign_roles()
        return [name for name in self._trainable if head is None or self.network.head_of(name) in (None, head)]

    def bayesian(self, head: int | None = None) -> list[str]:
        return [name for name in self.trainable(head) if name in self._bayesian]

    def is_given(self, name: str) -> bool:
        """Whether a parameter's value is the user's, pretrained or frozen, as opposed to a random start."""
        return name in self._pretrained or name in self._frozen

    def site(self, name: str, value: Tensor) -> Site:
        support = dist.constraints.independent(dist.constraints.real, value.dim())
        return Site(name, value.shape, support, layer=self._layers.get(name))

    def initial_values(self, known: Mapping[str, Tensor] | None = None) -> Weights:
        """`known`, completed with a fresh draw of any other tensor that is neither pretrained nor frozen."""
        own, known = self.network.tensors(), dict(known or {})
        if own.keys() <= known.keys():
            return known
        self.trainable()
        parameters, redrawn = self.network.parameters(), self.network.redrawn_tensors()
        kept = self._pretrained | self._frozen
        kept |= set() if self.learns_statistics and not self._frozen else own.keys() - parameters.keys()
        device = next(iter(known.values())).device if known else None
        return {name: (own if name in kept else redrawn)[name].to(device, copy=True) for name in own} | known

    def bind(self, values: Mapping[str, Tensor], learns_statistics: bool = False) -> "BayesianNet":
        """This model with other `values`, which it uses without copying."""
        bound = copy.copy(self)
        bound.values = dict(values)
        bound.learns_statistics = self.learns_statistics and learns_statistics
        return bound

    def __getstate__(self) -> dict[str, Any]:
        values = {name: value.detach() for name, value in self.values.items()}
        return vars(self) | {"values": values, "_statements": {}, "_points": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, prefix=f"net-{uuid.uuid4().hex[:12]}")

    def __call__(self, x: Tensor, y: Tensor | None = None, head: int | None = None, size: int | None = None) -> Tensor:
        """Where `x` is a minibatch, `size` is the number of examples in the whole task."""
        training = y is not None and torch.is_grad_enabled() and not MEASURING.get()
        outputs, distribution, particle_dims = self.forward(x, head, training)
        if y is not None:
            y = aligned(y, distribution, outputs, particle_dims)
            if poutine.util.is_validation_enabled() and not MEASURING.get():
                check_targets(y, distribution)
        per_row = len(distribution.batch_shape) - particle_dims - 1
        with pyro.plate("data", dim=-1), poutine.scale(scale=1.0 if size is None else size / len(x)):
            site: Any = dist.Independent(distribution, per_row) if per_row else distribution
            pyro.sample("obs", site, obs=y)
        return outputs

    def forward(self, x: Tensor, head: int | None, training: bool = False) -> tuple[Tensor, Distribution, int]:
        """Sample the weights. Gives the outputs, the likelihood, and how many dimensions of particles lead them."""
        weights, lead = self.sample_weights(head)
        head = self.network.head_number(head)
        x = self.network.inputs(x, self.values[self._trainable[0]])
        if not lead:
            outputs = self.network.outputs(weights, x, head, training, self.learns_statistics)
            return outputs, self.network.distribution(weights, outputs), 0
        # Pyro's vectorised particles give the weights leading dimensions, which layers do not take.
        lead = lead if lead[-1] == 1 else torch.Size([*lead, 1])  # `Predictive` leaves no room for the data's plate.
        stacked = {n: weights[n].reshape(-1, *self.values[n].shape) for n in self._statements[head]}
        particles = [weights | {n: w[i % len(w)] for n, w in stacked.items()} for i in range(lead.numel())]
        each = [self.network.outputs(w, x, head, training, self.learns_statistics) for w in particles]
        outputs = torch.stack(each).view(*lead[:-1], *each[0].shape)
        for name in [name for name in stacked if name.startswith(LIKELIHOOD)]:
            shape = self.values[name].shape
            weights[name] = stacked[name].view(-1, *[1] * (outputs.dim() - 1 - len(shape)), *shape)
        return outputs, self.network.distribution(weights, outputs), len(lead) - 1

    def sample_weights(self, head: int | None) -> tuple[Weights, torch.Size]:
        """Every tensor that the network needs, and the shape of the particles in them."""
        head = self.network.head_number(head)
        if head not in self._statements:
            self._prepare(head)
        weights, lead = dict(self.values), torch.Size()
        for name in self._points[head]:
            weights[name] = pyro.param(f"{self.prefix}.{name}", self.values[name])
        for name, (prior, hint) in self._statements[head].items():
            weight = weights[name] = pyro.sample(name, prior, infer={HINT: hint})  # type: ignore[arg-type]
            if not isinstance(weight, StandIn):
                lead = max(lead, weight.shape[: weight.dim() - len(prior.event_shape)], key=len)
        return weights, lead

    def _prepare(self, head: int) -> None:
        names, own = self.trainable(head), self.network.tensors()
        self.values = {name: t.clone() for name, t in own.items() if name not in self.values} | self.values
        self._points[head] = [name for name in names if name not in self._bayesian]
        self._statements[head] = {}
        for name in self.bayesian(head):
            start = self.values[name]
            hint = Hint(start, self._layers.get(name), not self.is_given(name))
            self._statements[head][name] = self.prior(name).to_event(start.dim()), hint

    def prior(self, name: str) -> dist.Normal:
        """A parameter's first prior."""
        like, is_likelihood = self.values[name], name.startswith(LIKELIHOOD)
        is_centred = name in self._pretrained or is_likelihood
        loc = self.network.parameters()[name].detach().to(like, copy=True) if is_centred else like.new_zeros(())
        kernel = self.values.get(name.removesuffix("bias") + "weight", like) if name in self._layers else like
        default = 1 / math.sqrt(kernel[0].numel()) if kernel.dim() > 1 else 1.0
        scale = like.new_full((), _LIKELIHOOD_PRIOR_SCALE if is_likelihood else self.prior_scale or default)
        return DiagonalNormal(loc.expand(like.shape), scale.expand(like.shape))

    def describe(self) -> dict[str, Any]:
        """The model's settings as plain data."""
        likelihood = self.network.likelihood
        return {
            "net": repr(self.net),
            "likelihood": repr(likelihood) if isinstance(likelihood, nn.Module) else as_plain(likelihood),
            "prior_scale": self.prior_scale,
            **self.patterns,
        }
