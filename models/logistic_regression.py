"""Streaming logistic regression on the Wisconsin breast cancer data, which scikit-learn ships."""

import pyro
import pyro.distributions as dist
import torch
from sklearn.datasets import load_breast_cancer

import pyro_cl as cl


def model(x: torch.Tensor, y: torch.Tensor | None = None) -> None:
    weights = pyro.sample("weights", dist.Normal(torch.zeros(x.shape[1]), 1.0).to_event(1))
    intercept = pyro.sample("intercept", dist.Normal(0.0, 2.0))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Bernoulli(logits=x @ weights + intercept), obs=y)


if __name__ == "__main__":
    x, y = (torch.tensor(array).float() for array in load_breast_cancer(return_X_y=True))
    x = (x[:, :5] - x[:150, :5].mean(0)) / x[:150, :5].std(0)  # scaled by the first batch alone
    learner = cl.Learner(model, cl.VCL(cl.FullCovariance()))
    for rows in torch.arange(450).split(150):
        learner.update(x[rows], y[rows])
    print(learner.posterior.summary())
    print("accuracy on later rows:", (learner.predict(x[450:]).mode == y[450:]).float().mean().item())
