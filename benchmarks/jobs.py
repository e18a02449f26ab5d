"""Whole jobs, ours against the peers'. Each function gives rows for `speed.py`."""

import itertools
import subprocess
import sys
import warnings

import peers
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from steps import clocked, network, seconds
from torch.nn import functional

import pyro_cl as cl

NETWORK = "784-100-100-10"


def regression(x, y=None):
    weights = pyro.sample("weights", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    offset, noise = pyro.sample("offset", dist.Normal(0.0, 5.0)), pyro.sample("noise", dist.LogNormal(0.0, 1.0))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(x @ weights + offset, noise), obs=y)


def own_model_rows(budget):
    """Adam and one particle on both sides. Our time includes all that `Learner.update` does around its steps."""
    x = torch.randn(500, 10)
    y = x.sum(1) + torch.randn(500)
    pyro.clear_param_store()
    svi = SVI(regression, AutoNormal(regression), pyro.optim.Adam({"lr": 0.01, "fused": True}), Trace_ELBO())

    def stock(steps):
        with pyro.validation_enabled(False):
            return clocked(lambda: [svi.step(x, y) for _ in range(steps)]) / steps

    def ours(steps):
        steps = max(steps, 1000)
        learner = cl.Learner(regression, cl.VCL(cl.MeanField(), epochs=steps, lr=0.01, particles=1))
        return clocked(learner.update, x, y) / steps

    took = seconds({"stock": stock, "ours": ours}, budget)
    yield "a step on a small Pyro model", "SVI with AutoNormal", took["stock"], took["ours"], 3


def accuracy(predict, stream, part="test"):
    scored = [getattr(task, part) for task in stream]
    return sum((predict(examples.x).argmax(1) == examples.y).float().mean().item() for examples in scored) / len(scored)


def peer_vcl(stream, epochs, kl_weight=0.1, start=-5.0, lr=1e-3):
    """VCL on bayesian-torch. The best of nine settings on validation data. Gives seconds and a predictor."""
    (net, layers), took = peers.bayesian_torch_net(network(NETWORK)[0]), 0.0
    names = "mu_{}", "rho_{}", "prior_{}_mu", "prior_{}_sigma"
    sites = [[getattr(layer, name.format(part)) for name in names] for layer in layers for part in ("weight", "bias")]
    for site in sites:
        site[1].data.fill_(start)
    size = len(stream[0].train)

    def loss(x, y):
        # `kl_div` gives a mean over the weights.
        kl = sum(layers[0].kl_div(mu, functional.softplus(rho), *prior) * mu.numel() for mu, rho, *prior in sites)
        return functional.cross_entropy(net(x), y) + kl_weight * kl / size

    for task in stream:
        steps = round(epochs * size / peers.BATCH)
        took += steps * peers.trainer(net.parameters(), loss, task.train.x, task.train.y, lr)(steps)
        for mu, rho, prior_mu, prior_sigma in sites:
            prior_mu.copy_(mu.detach())
            prior_sigma.copy_(functional.softplus(rho.detach()))
    return took, torch.no_grad()(lambda x: sum(net(x).softmax(1) for _ in range(10)))


def ninety_percent_rows():
    """The shortest run to 90% counts. We double our epochs, and the peer halves its own from 12 times our time."""
    stream = cl.streams.permuted(cl.datasets.load("mnist"), 10)
    for epochs in (0.25 * 2**i for i in itertools.count()):
        learner = cl.Learner(cl.BayesianNet(cl.MLP([784, 100, 100, 10])), cl.VCL(cl.Kronecker(), epochs=epochs))
        own = sum(clocked(learner.update, task) for task in stream)
        if accuracy(lambda x, learner=learner: learner.predict(x, draws=10).probs, stream) >= 0.9:
            break
    epochs = 0.25 * 12 * own / peer_vcl(stream, 0.25)[0]
    took, predict = peer_vcl(stream, epochs)
    reached = accuracy(predict, stream)
    while reached >= 0.9:
        epochs /= 2
        shorter, predict = peer_vcl(stream, epochs)
        if accuracy(predict, stream) < 0.9:
            break
        took = shorter
    against = "VCL on bayesian-torch" + ("" if reached >= 0.9 else f", stopped at {reached:.1%}")
    yield "90% ACC on 10 permuted tasks", against, took, own, 10


def ewc_rows(tasks=3):
    """One epoch a task, and the Fisher. Avalanche squares whole batches' gradients, which costs less than ours."""
    with warnings.catch_warnings(action="ignore"):
        from avalanche.benchmarks import benchmark_from_datasets
        from avalanche.benchmarks.utils import as_classification_dataset
        from avalanche.logging import BaseLogger
        from avalanche.training import EWC
        from avalanche.training.plugins import EvaluationPlugin

    stream, net = cl.streams.permuted(cl.datasets.load("mnist"), tasks), network(NETWORK)[0]
    learner = cl.Learner(cl.BayesianNet(net), cl.EWC(epochs=1))
    own = sum(clocked(learner.update, task) for task in stream)
    parts = [torch.utils.data.TensorDataset(task.train.x, task.train.y) for task in stream]
    for part in parts:
        part.targets = part.tensors[1].tolist()
    experiences = benchmark_from_datasets(train=[as_classification_dataset(part) for part in parts]).train_stream
    strategy = EWC(
        model=net,
        optimizer=torch.optim.Adam(net.parameters(), fused=True),
        criterion=functional.cross_entropy,
        ewc_lambda=100,
        train_mb_size=peers.BATCH,
        evaluator=EvaluationPlugin(loggers=[BaseLogger()]),
    )
    yield f"EWC on {tasks} permuted tasks", "Avalanche", sum(clocked(strategy.train, e) for e in experiences), own, 2


def help_rows():
    command = [sys.executable, "-m", "pyro_cl", "--help"]
    took = min(clocked(lambda: subprocess.run(command, check=True, capture_output=True)) for _ in range(3))
    yield "pyro-cl --help", "the limit", 0.5, took, 1
