"""Checks for families and methods of your own. Each raises an `AssertionError` that says what is wrong."""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from .effects.isolation import isolated
from .effects.posterior import Posterior
from .effects.prior import with_prior
from .elbo.bound import BoundELBO
from .guides.guide import Guide
from .learner import Learner
from .methods.method import Method
from .methods.state import tensors_in
from .methods.vcl import VCL
from .models.mlp import MLP
from .models.net import BayesianNet

__all__ = ["check_family", "check_method"]


def check_family(family: Any) -> None:
    """Check a family's gradients, KL, freezing and checkpoints, and that it finds a known posterior."""
    with isolated("check_family"):
        x, y = _blobs(0)
        _check_guide(BayesianNet(MLP([4, 5, 2])), family, (x, y))
        _check_guide(_constrained_model, family, (x[:, 0],))
        _check_conjugate(family)
        check_method(VCL(family, epochs=30, lr=0.02), layouts=(2,))


def check_method(method: Method, layouts: tuple[int, ...] = (1, 2)) -> None:
    """Check that a method learns two small tasks, repeatably and with no side effects, and survives a checkpoint.

    Args:
        layouts: the numbers of heads to try: one that both tasks share, and one for each.
    """
    with isolated("check_method"):
        for heads in layouts:
            _check_layout(method, heads)


def _require(condition: Any, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


def _blobs(task: int) -> tuple[Tensor, Tensor]:
    """Two classes that one feature separates. A third feature tells the tasks apart."""
    y = torch.arange(120) % 2
    x = 0.5 * torch.randn(120, 4)
    x[:, task] += 4.0 * y - 2.0
    x[:, 2] += task
    return x, y


def _constrained_model(y: Tensor) -> None:
    loc = pyro.sample("loc", dist.Normal(torch.zeros(2, 3), 1.0).to_event(2))
    noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
    with pyro.plate("data"):
        pyro.sample("y", dist.Normal(loc.sum(), noise), obs=y)


def _same(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))


def _train(model: Callable[..., Any], guide: Guide, args: tuple[Tensor, ...]) -> Posterior:
    optimizer, elbo = torch.optim.Adam(guide.parameters(), 0.01), BoundELBO(2)
    for _ in range(5):
        optimizer.zero_grad()
        elbo.loss_and_grads(model, guide, *args)
        for name, parameter in guide.named_parameters():
            _require(parameter.grad is not None, f"The parameter {name} gets no gradient.")
            _require(
                parameter.grad is not None and parameter.grad.isfinite().all(), f"{name}'s gradient is not finite."
            )
        optimizer.step()
    guide.consolidate(*args)
    return guide.posterior()


def _check_guide(model: Callable[..., Any], family: Any, args: tuple[Tensor, ...]) -> None:
    guide = Guide(model, family, args)
    other = {p.data_ptr() for p in Guide(model, family, args).parameters() if p.numel()}
    _require(not other & {p.data_ptr() for p in guide.parameters()}, "Two guides share a parameter.")
    posterior = _train(model, guide, args)
    draws = posterior.sample([4])
    for name, site in posterior.sites.items():
        _require(site.support.check(draws[name]).all(), f"Draws of {name} leave its support.")
        _require(not torch.equal(draws[name][0], draws[name][1]), f"Draws of {name} do not vary.")
    before = posterior.log_prob(draws)
    _require(before.isfinite().all(), "The posterior's log_prob is not finite at its own draws.")

    next_model = with_prior(model, posterior)
    next_guide = Guide(next_model, family, args)
    with torch.no_grad():
        kl = BoundELBO(8).evaluate(next_model, next_guide, args, {}).kl
    _require(abs(kl) < 1e-3, f"A guide that starts from its prior has a KL of {kl:.3g}, not 0.")
    _train(next_model, next_guide, args)
    _train(next_model, copy.deepcopy(next_guide), args)
    _train(model, guide, args)
    _require(torch.equal(posterior.log_prob(draws), before), "The posterior moved when a guide trained on.")

    with torch.no_grad():
        elbos = BoundELBO(100), BoundELBO(100, kl="sampled")
        bound, sampled = (torch.stack([e.evaluate(model, guide, args, {}).kl for _ in range(10)]) for e in elbos)
    error = 5 * (bound - sampled).std() / 10**0.5 + 1e-3 * sampled.mean().abs()
    _require(bound.mean() > sampled.mean() - error, "The closed-form KL is below a sampled estimate of the true one.")


def _check_conjugate(family: Any) -> None:
    def model(y: Tensor) -> None:
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("data"):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    y = 2 + torch.randn(24)
    found = Learner(model, VCL(family, epochs=250, lr=0.05, particles=16)).update(y).posterior["mean"]
    mean, stddev = y.sum() / 25, 0.2
    _require(abs(found.mean - mean) < stddev, f"It puts a conjugate mean of {mean:.2f} at {found.mean:.2f}.")
    _require(0.5 < found.stddev / stddev < 3, f"It gives a conjugate sd of {stddev} as {found.stddev:.2f}.")


def _check_layout(method: Method, heads: int) -> None:
    model = BayesianNet(MLP([4, 16, 2], heads=heads + (heads > 1)))
    tasks = [(*_blobs(task), task if heads > 1 else 0) for task in range(2)]
    own = [tensor.clone() for tensor in model.network.tensors().values()]
    random_state = torch.get_rng_state()

    learner = Learner(model, method, seed=1).update(*tasks[0])
    first_state, kept = learner.state, [tensor.clone() for tensor in tensors_in(learner.state)]
    x, y, head = tasks[0]
    _require((learner.predict(x, head).mode == y).float().mean() > 0.9, "It does not learn an easy first task.")
    with tempfile.TemporaryDirectory() as folder:
        learner.save(Path(folder, "learner.pt"))
        resumed = Learner.load(Path(folder, "learner.pt"), model, method)
    resumed.recall(tasks[:1])

    learner.update(*tasks[1])
    _require(_same(tensors_in(first_state), kept), "update changed the state that it was given.")
    resumed.update(*tasks[1])
    _require(
        _same(tensors_in(resumed.state), tensors_in(learner.state)), "A resumed learner differs from an unbroken one."
    )
    again = Learner(model, method, seed=1).update(*tasks[0])
    _require(_same(tensors_in(again.state), kept), "One seed gives two results.")

    learned = [tensor.clone() for tensor in tensors_in(learner.state)]
    _require(not _same(learned, kept), "The second task changes nothing.")
    for x, _, head in tasks:
        probs = learner.predict(x, head).probs
        _require(
            probs.shape == (len(x), 2) and torch.allclose(probs.sum(1), torch.ones(())), "probs are no distribution."
        )
    _require(_same(tensors_in(learner.state), learned), "predictor changed the state.")
    _require(_same(list(model.network.tensors().values()), own), "It changed the user's network.")
    _require(torch.equal(torch.get_rng_state(), random_state), "It moved the global random state.")
    _require(not pyro.get_param_store().keys(), "It left parameters in Pyro's store.")
    unused = [_head_weights(state, heads) for state in (first_state, learner.state)]
    _require(heads == 1 or all(torch.equal(unused[0][0], w) for w in unused[1]), "A head that no task used has moved.")


def _head_weights(state: Any, head: int) -> list[Tensor]:
    """Every copy of that head's weight in a state."""
    if isinstance(state, dict):
        own = [state[name]] if (name := f"heads.{head}.weight") in state else []
        return own + _head_weights(list(state.values()), head)
    return [weight for item in state for weight in _head_weights(item, head)] if isinstance(state, list) else []
