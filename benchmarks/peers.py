"""The same training step, written as a user of each peer library would write it.

Each maker takes a `Sequential` of plain layers, data and a number of particles. It returns a function that trains
for some steps, and gives the seconds of one. All use fused Adam, the KL once a step, and batches from tensors.
"""

import copy
import itertools
import operator
import time

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal, init_to_value
from torch import nn
from torch.nn import functional

BATCH = 256


def batches(x, y, steps):
    orders = (torch.randperm(len(x)).split(BATCH) for _ in itertools.count())
    for rows in itertools.islice(itertools.chain.from_iterable(orders), steps):
        yield x.index_select(0, rows), y[rows]


def timed(step, x, y):
    def train(steps):
        start = time.perf_counter()
        with pyro.validation_enabled(False):
            for batch in batches(x, y, steps):
                step(*batch)
        return (time.perf_counter() - start) / steps

    return train


def trainer(parameters, loss, x, y, lr=1e-3):
    optimizer = torch.optim.Adam(parameters, lr, fused=True)

    def step(inputs, labels):
        optimizer.zero_grad()
        loss(inputs, labels).backward()
        optimizer.step()

    return timed(step, x, y)


def converted(net, linear, convolution):
    """`net` with a peer's layers in place of its own, and those layers."""

    def convert(layer):
        if isinstance(layer, nn.Conv2d):
            return convolution(layer.in_channels, layer.out_channels, layer.kernel_size, layer.stride, layer.padding)
        return linear(layer.in_features, layer.out_features) if isinstance(layer, nn.Linear) else layer

    new = nn.Sequential(*map(convert, net))
    return new, [layer for layer in new if list(layer.parameters())]


def applied(net, weights, x):
    """`net` at the given weights and biases."""
    weights = iter(weights)
    for layer in net:
        if isinstance(layer, nn.Conv2d):
            x = functional.conv2d(x, next(weights), next(weights), layer.stride, layer.padding)
        else:
            x = functional.linear(x, next(weights), next(weights)) if isinstance(layer, nn.Linear) else layer(x)
    return x


def plain(net, x, y):
    """No uncertainty: the hand-written loop that fine-tuning is held to."""
    net = copy.deepcopy(net)
    return trainer(net.parameters(), lambda x, y: functional.cross_entropy(net(x), y), x, y)


def bayesian_torch_net(net):
    from bayesian_torch.layers import Conv2dReparameterization, LinearReparameterization

    net, layers = converted(net, LinearReparameterization, Conv2dReparameterization)
    for layer in layers:
        layer.dnn_to_bnn_flag = True  # or it works out the KL again for every particle
    return net, layers


def bayesian_torch(net, x, y, particles):
    net, layers = bayesian_torch_net(net)

    def loss(inputs, labels):
        fit = sum(functional.cross_entropy(net(inputs), labels) for _ in range(particles)) / particles
        return fit + sum(layer.kl_loss() for layer in layers) / len(x)

    return trainer(net.parameters(), loss, x, y)


def blitz(net, x, y, particles):
    """Its layers sample their KL in every pass."""
    from blitz.modules import BayesianConv2d, BayesianLinear

    net, layers = converted(net, BayesianLinear, lambda a, b, size, *more: BayesianConv2d(a, b, size, 1, *more))

    def particle(inputs, labels):
        fit = functional.cross_entropy(net(inputs), labels)
        return fit + sum(layer.log_variational_posterior - layer.log_prior for layer in layers) / len(x)

    return trainer(net.parameters(), lambda *batch: sum(particle(*batch) for _ in range(particles)) / particles, x, y)


def tyxe(net, x, y, particles):
    pyro.util.deep_getattr = lambda module, name: operator.attrgetter(name)(module)  # which Pyro 1.9 has moved
    import tyxe

    prior, likelihood = tyxe.priors.IIDPrior(dist.Normal(0.0, 1.0)), tyxe.likelihoods.Categorical(len(x))
    bnn = tyxe.VariationalBNN(
        copy.deepcopy(net), prior, likelihood, lambda m: tyxe.guides.AutoNormal(m, init_scale=0.01)
    )
    svi = SVI(bnn.model, bnn.guide, pyro.optim.Adam({"fused": True}), TraceMeanField_ELBO(particles))
    return timed(lambda inputs, labels: svi.step((inputs,), labels), x, y)


def stock_pyro(net, x, y, particles):
    starts = {f"w{i}": weight.detach().clone() for i, weight in enumerate(net.parameters())}
    is_vectorised = particles > 1 and not any(isinstance(layer, nn.Conv2d) for layer in net)

    def model(inputs, labels):
        weights = [pyro.sample(n, dist.Normal(0.0, 1.0).expand(w.shape).to_event(w.dim())) for n, w in starts.items()]
        if weights[0].dim() > starts["w0"].dim():
            for i in range(0, len(weights), 2):
                inputs = (inputs.relu() if i else inputs) @ weights[i].squeeze(-3).mT + weights[i + 1]
        else:
            inputs = applied(net, weights, inputs)
        with pyro.plate("data", dim=-1), pyro.poutine.scale(scale=len(x) / len(labels)):
            pyro.sample("y", dist.Categorical(logits=inputs), obs=labels)

    elbo = TraceMeanField_ELBO(particles, max_plate_nesting=1, vectorize_particles=is_vectorised)
    guide = AutoNormal(model, init_loc_fn=init_to_value(values=starts), init_scale=0.01)
    return timed(SVI(model, guide, pyro.optim.Adam({"fused": True}), elbo).step, x, y)


PEERS = {"bayesian-torch": bayesian_torch, "blitz": blitz, "TyXe": tyxe, "stock Pyro": stock_pyro}
