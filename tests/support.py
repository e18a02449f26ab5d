"""Small models and data that several test files use."""

from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_cl as cl
from pyro_cl.methods.state import tensors_in

ROOT = Path(__file__).parent.parent


def approx(expected, **tolerance):
    """`pytest.approx`, which takes no tensors of its own."""
    return pytest.approx(expected.tolist() if isinstance(expected, torch.Tensor) else expected, **tolerance)


def normal_mean(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 2.0))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def regression(x, y=None):
    w = pyro.sample("w", dist.Normal(x.new_zeros(x.shape[1]), 2.0).to_event(1))
    b = pyro.sample("b", dist.Normal(x.new_zeros(()), 2.0))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal((x * w).sum(-1) + b, 0.5), obs=y)


def constrained(y):
    pyro.sample("positive", dist.Gamma(2.0, 2.0))
    pyro.sample("simplex", dist.Dirichlet(torch.ones(3)))
    pyro.sample("correlation", dist.LKJCholesky(3))
    with pyro.plate("pair", 2):
        unit = pyro.sample("interval", dist.Uniform(2.0, 5.0))
        pyro.sample("y", dist.Normal(unit, 1.0), obs=y)


def exact_regression(x, y):
    """The mean and covariance of (w, b) under `regression`."""
    design = torch.cat([x, torch.ones(len(x), 1)], 1).double()
    covariance = torch.linalg.inv(design.T @ design / 0.25 + torch.eye(design.shape[1]) / 4)
    return covariance @ design.T @ y.double() / 0.25, covariance


def blobs(rows=60, features=4, classes=2):
    y = torch.arange(rows) % classes
    return torch.randn(rows, features) + 3 * torch.eye(features)[y], y


def small_net(heads=1, **options):
    return cl.BayesianNet(cl.MLP([4, 6, 2], heads=heads), **options)


def small_stream(tasks=2, **options):
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(100 * tasks) % (2 * tasks)
    x = torch.randn(len(y), 4, generator=generator) + 3 * torch.randn(2 * tasks, 4, generator=generator)[y]
    return cl.streams.split(cl.datasets.load((x, y)), **options)


def perturb(guide, size=0.3):
    with torch.no_grad():
        for parameter in guide.parameters():
            parameter += size * torch.randn_like(parameter)
    return guide


def same_state(first, second):
    first, second = tensors_in(first), tensors_in(second)
    return len(first) == len(second) and all(map(torch.equal, first, second))


def mean_and_error(values):
    values = torch.stack([torch.as_tensor(value) for value in values]).double()
    return values.mean(0), values.std(0) / len(values) ** 0.5


QUICK = {"epochs": 30, "lr": 0.02}
METHODS = {
    "vcl": cl.VCL(cl.Mixture(2), **QUICK),
    "vcl-kronecker": cl.VCL(cl.Kronecker(), **QUICK),
    "ucb": cl.UCB(cl.MeanField(), optimizer="adam", **QUICK),
    "finetune": cl.Finetune(**QUICK),
    "ewc": cl.EWC(**QUICK),
    "lwf": cl.LwF(**QUICK),
    "imm": cl.IMM(optimizer="adam", **QUICK),
    "bagging": cl.Bagging(**QUICK),
    "joint": cl.Joint(**QUICK),
    "coreset": cl.Coreset(cl.VCL(cl.MeanField(), **QUICK), 8, epochs=5),
}
