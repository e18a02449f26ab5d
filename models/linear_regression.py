"""Streaming linear regression with unknown noise. A full covariance carries the weights' correlations."""

import pyro
import pyro.distributions as dist
import torch

import pyro_cl as cl


def model(x: torch.Tensor, y: torch.Tensor | None = None) -> None:
    weights = pyro.sample("weights", dist.Normal(torch.zeros(x.shape[1]), 5.0).to_event(1))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(x @ weights, noise), obs=y)


if __name__ == "__main__":
    torch.manual_seed(0)
    learner = cl.Learner(model, cl.VCL(cl.FullCovariance()))
    for _ in range(3):
        x = torch.randn(100, 2)
        learner.update(x, x @ torch.tensor([1.0, -2.0]) + 0.3 * torch.randn(100))
    print(learner.posterior.summary())
