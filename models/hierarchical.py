"""Group means around a population mean. Each task brings new groups, so their sites are local."""

import pyro
import pyro.distributions as dist
import torch

import pyro_cl as cl


def model(group: torch.Tensor, y: torch.Tensor | None = None) -> None:
    population = pyro.sample("population", dist.Normal(0.0, 10.0))
    spread = pyro.sample("spread", dist.LogNormal(0.0, 1.0))
    with pyro.plate("groups", int(group.max()) + 1):
        means = pyro.sample("means", dist.Normal(population, spread))
    with pyro.plate("data", len(group)):
        pyro.sample("y", dist.Normal(means[group], 1.0), obs=y)


if __name__ == "__main__":
    torch.manual_seed(0)
    learner = cl.Learner(model, cl.VCL(cl.FullCovariance()), local=["means"])
    for groups in (8, 12):
        group = torch.arange(groups).repeat(10)
        learner.update(group, (3 + 2 * torch.randn(groups))[group] + torch.randn(len(group)))
    print(learner.posterior.summary().loc[["population", "spread"]])
