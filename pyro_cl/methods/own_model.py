"""Running a user's own Pyro model on a learner's state."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor, nn
from torch.distributions import Distribution

from ..effects.calls import Call
from ..effects.posterior import Posterior
from ..effects.prior import Model
from ..effects.substitution import Substitution
from ..effects.survey import is_data
from ..models.prediction import Prediction, average
from .predictive import predictive_branches

__all__ = ["point_parameters", "predict"]


@contextmanager
def point_parameters(
    model: Model, stored: Mapping[str, Tensor], run_once: Callable[[], Any]
) -> Iterator[dict[str, Tensor]]:
    """The model's `pyro.param` leaves, holding the `stored` values until the block ends.

    Some of them live in the user's own modules, so their values are put back afterwards.
    """
    with pyro.get_param_store().scope():
        with torch.no_grad():
            run_once()
        leaves = dict(pyro.get_param_store().named_parameters())
        if isinstance(model, nn.Module):  # A PyroModule can keep its parameters out of the store.
            own = {name: p for name, p in model.named_parameters() if p.requires_grad}
            leaves = {name: p for name, p in leaves.items() if p not in set(own.values())} | own
        originals = {name: (leaf.detach().clone(), leaf.grad) for name, leaf in leaves.items()}
        try:
            for name, leaf in leaves.items():
                leaf.grad = None
                if name in stored and stored[name].shape == leaf.shape:
                    leaf.detach().copy_(stored[name])
            yield leaves
        finally:
            for name, (value, grad) in originals.items():
                leaves[name].detach().copy_(value)
                leaves[name].grad = grad


def predict(
    model: Model, posterior: Posterior, state: Mapping[str, Any], call: Call, site: str | None, draws: int
) -> Prediction:
    """The posterior predictive of an observed site. Local sites draw from their priors, as for new members."""
    observations = state["observations"]
    if site not in observations and (site is not None or len(observations) != 1):
        raise ValueError(f"Say which observed site to predict with site=, one of: {', '.join(observations)}.")
    name = site or observations[0]
    joint = posterior.joint.over([carried for carried in posterior if carried not in (posterior.local or ())])

    def likelihood(values: Mapping[str, Tensor]) -> Distribution:
        with poutine.block(), Substitution(posterior.sites, values) as run:
            model(*call[0], **call[1])
        messages = run.others | {n: msg for n, msg in run.observations.items() if is_data(msg)}
        if name not in messages:
            raise ValueError(f"With these arguments the model does not reach its site {name!r}.")
        if any(run.indices.get(frame.name) is not None for frame in messages[name]["cond_indep_stack"]):
            raise ValueError(
                f"Site {name!r} is in a subsampled plate, so a prediction would not line up with your rows. "
                "Give the model an argument that switches subsampling off, and use it here."
            )
        return messages[name]["fn"]

    def likelihoods() -> Iterator[tuple[float, Distribution]]:
        for weight, branch, count in predictive_branches(joint, draws, draws if joint.is_exact else 2):
            values = branch.sample(count, balanced=count > 2)
            for i in range(count):
                yield weight, _frozen(likelihood({name: value[i] for name, value in values.items()}))

    def run_once() -> None:
        likelihood({name: value[0] for name, value in joint.sample(1).items()})

    with point_parameters(model, state["parameters"], run_once):
        return average(likelihoods())


def _frozen(distribution: Distribution) -> Distribution:
    """A copy that holds none of the model's parameters, whose values are about to be put back."""
    copied = object.__new__(type(distribution))
    for name, value in vars(distribution).items():
        value = _frozen(value) if isinstance(value, Distribution) else value
        vars(copied)[name] = value.detach().clone() if isinstance(value, Tensor) else value
    return copied
