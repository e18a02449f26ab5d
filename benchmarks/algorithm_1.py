"""Algorithm 1 and Theorem 1 of Phan et al. (2022) as they are written: a training step, made as in `peers`."""

import itertools
import math

import peers
import torch
from torch import nn
from torch.nn import functional


def relaxed_gate(log_weights):
    """With the components first, which for many gates is faster than `RelaxedOneHotCategorical`."""
    return ((log_weights - torch.rand_like(log_weights).add(1e-20).log().neg().log()) / 0.5).softmax(0)


def algorithm_1(net, x, y, particles, gate, components=3):
    shapes = [weight.shape for weight in net.parameters()]
    locs = [nn.Parameter(0.05 * torch.randn(components, *shape)) for shape in shapes]
    log_scales = [nn.Parameter(torch.full((components, *shape), -3.0)) for shape in shapes]
    gate_shapes = {"weight": shapes, "site": [()] * len(shapes), "network": [()]}[gate]
    logits = [nn.Parameter(torch.zeros(components, *shape)) for shape in gate_shapes]

    def spread(values):
        return [v.view(*v.shape, *[1] * (loc.dim() - v.dim())) for v, loc in zip(itertools.cycle(values), locs)]

    def loss(inputs, labels):
        scales, log_weights, fit = [s.exp() for s in log_scales], [part.log_softmax(0) for part in logits], 0.0
        for _ in range(particles):
            gates = spread([relaxed_gate(weights) for weights in log_weights])
            weights = [(g * (m + s * torch.randn_like(m))).sum(0) for g, m, s in zip(gates, locs, scales, strict=True)]
            fit = fit + functional.cross_entropy(peers.applied(net, weights, inputs), labels) / particles
        parts = zip(spread(log_weights), locs, scales, log_scales, strict=True)
        kl = sum((w.exp() * ((s * s + m * m - 1) / 2 - log_s)).sum() for w, m, s, log_s in parts)
        return fit + (kl + sum((w.exp() * (w + math.log(components))).sum() for w in log_weights)) / len(x)

    return peers.trainer([*locs, *log_scales, *logits], loss, x, y)
