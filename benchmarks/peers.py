"""The same training step, written as a user of each peer library would write it.

Each maker takes layer sizes, data and a number of particles, and returns a function that trains for some steps.
All use fused Adam where they can, the KL once a step, and batches gathered from tensors.
"""

import itertools
import math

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


def trainer(parameters, loss, x, y):
    optimizer = torch.optim.Adam(parameters, 1e-3, fused=True)

    def train(steps):
        for batch in batches(x, y, steps):
            optimizer.zero_grad()
            loss(*batch).backward()
            optimizer.step()

    return train


def stack(layers):
    return nn.Sequential(*itertools.chain.from_iterable((layer, nn.ReLU()) for layer in layers))[:-1]


def plain(sizes, x, y, particles=1):
    """No uncertainty: the floor, and the hand-written loop that fine-tuning is held to."""
    net = stack(nn.Linear(*pair) for pair in itertools.pairwise(sizes))
    return trainer(net.parameters(), lambda x, y: functional.cross_entropy(net(x), y), x, y)


def bayesian_torch_net(sizes):
    from bayesian_torch.layers import LinearReparameterization

    layers = [LinearReparameterization(*pair) for pair in itertools.pairwise(sizes)]
    for layer in layers:
        layer.dnn_to_bnn_flag = True  # or it works out the KL again for every particle
    return stack(layers), layers


def bayesian_torch(sizes, x, y, particles):
    net, layers = bayesian_torch_net(sizes)

    def loss(inputs, labels):
        fit = sum(functional.cross_entropy(net(inputs), labels) for _ in range(particles)) / particles
        return fit + sum(layer.kl_loss() for layer in layers) / len(x)

    return trainer(net.parameters(), loss, x, y)


def stock_pyro(sizes, x, y, particles):
    shapes = {}
    for i, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
        shapes |= {f"w{i}": (inputs, outputs), f"b{i}": (1, outputs)}

    def model(inputs, labels):
        weights = [pyro.sample(n, dist.Normal(0.0, 1.0).expand(shape).to_event(2)) for n, shape in shapes.items()]
        weights = [w.squeeze(-3) if w.dim() > 2 else w for w in weights]
        for i in range(0, len(weights), 2):
            inputs = (inputs.relu() if i else inputs) @ weights[i] + weights[i + 1]
        with pyro.plate("data", dim=-1), pyro.poutine.scale(scale=len(x) / len(labels)):
            pyro.sample("y", dist.Categorical(logits=inputs), obs=labels)

    pyro.clear_param_store()
    start = init_to_value(values={name: 0.05 * torch.randn(shape) for name, shape in shapes.items()})
    elbo = TraceMeanField_ELBO(particles, max_plate_nesting=1, vectorize_particles=True)
    svi = SVI(model, AutoNormal(model, init_loc_fn=start, init_scale=0.01), pyro.optim.Adam({"fused": True}), elbo)

    def train(steps):
        with pyro.validation_enabled(False):
            for batch in batches(x, y, steps):
                svi.step(*batch)

    return train


def pyro_gate(log_weights):
    relaxed = dist.RelaxedOneHotCategorical(torch.tensor(0.5), logits=log_weights.movedim(0, -1), validate_args=False)
    return relaxed.rsample().movedim(-1, 0)


def handmade_gate(log_weights):
    """The same draw with the components first, which is faster for many gates."""
    return ((log_weights - torch.rand_like(log_weights).add(1e-20).log().neg().log()) / 0.5).softmax(0)


def algorithm_1(sizes, x, y, particles, gate, draw, components=3):
    """Phan et al.'s Algorithm 1 and Theorem 1, as they are written."""
    shapes = [shape for inputs, outputs in itertools.pairwise(sizes) for shape in ((outputs, inputs), (outputs,))]
    locs = [nn.Parameter(0.05 * torch.randn(components, *shape)) for shape in shapes]
    log_scales = [nn.Parameter(torch.full((components, *shape), -3.0)) for shape in shapes]
    gate_shapes = {"weight": shapes, "site": [()] * len(shapes), "network": [()]}[gate]
    logits = [nn.Parameter(torch.zeros(components, *shape)) for shape in gate_shapes]

    def spread(values):
        return [v.view(*v.shape, *[1] * (loc.dim() - v.dim())) for v, loc in zip(itertools.cycle(values), locs)]

    def loss(inputs, labels):
        scales, log_weights, fit = ([s.exp() for s in log_scales], [part.log_softmax(0) for part in logits], 0.0)
        for _ in range(particles):
            gates = spread([draw(weights) for weights in log_weights])
            weights = [(g * (m + s * torch.randn_like(m))).sum(0) for g, m, s in zip(gates, locs, scales, strict=True)]
            hidden = inputs
            for i in range(0, len(weights), 2):
                hidden = functional.linear(hidden.relu() if i else hidden, weights[i], weights[i + 1])
            fit = fit + functional.cross_entropy(hidden, labels) / particles
        parts = zip(spread(log_weights), locs, scales, log_scales, strict=True)
        kl = sum((w.exp() * ((s * s + m * m - 1) / 2 - log_s)).sum() for w, m, s, log_s in parts)
        return fit + (kl + sum((w.exp() * (w + math.log(components))).sum() for w in log_weights)) / len(x)

    return trainer([*locs, *log_scales, *logits], loss, x, y)
