"""One training step on a network, ours against the peers'. Each function gives rows for `speed.py`."""

import itertools
import statistics
import time

import peers
import pyro
import torch
from algorithm_1 import algorithm_1
from torch import nn

import pyro_cl as cl

ROWS, GATES = 40 * peers.BATCH, ["weight", "site", "network"]
WARM_UP = 25
"""Steps of each task that are not timed. They cover its recording."""


def network(name):
    """A plain network and the shape of its input, from "convnet" or sizes such as "784-100-10"."""
    if name == "convnet":
        blocks = [(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for a, b in ((1, 16), (16, 32))]
        return nn.Sequential(*itertools.chain(*blocks), nn.Flatten(), nn.Linear(32 * 7 * 7, 10)), (1, 28, 28)
    sizes = [int(size) for size in name.split("-")]
    layers = [layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1]), sizes[:1]


def ours(net, x, y, method, *family, **settings):
    """Through `Learner.update` on a later task. The clock is read each time that the learner asks for a batch."""
    learner, moments = cl.Learner(cl.BayesianNet(net), method(*family, epochs=0.01, **settings)).update(x, y), []
    examples = cl.Examples(x, y).then(lambda batch: moments.append(time.perf_counter()) or batch)

    def train(steps):
        epochs = (WARM_UP + steps + 1) * peers.BATCH / len(x)
        learner.method = method(*family, epochs=epochs, batch_size=peers.BATCH, **settings)
        learner.update(examples)
        return (moments[-1] - moments[-1 - steps]) / steps

    return train


def seconds(contestants, budget, rounds=3):
    """The median step of each contestant, over rounds that alternate between them."""
    steps = {name: max(3, round(budget / train(2))) for name, train in contestants.items()}
    times = [{name: train(steps[name]) for name, train in contestants.items()} for _ in range(rounds)]
    return {name: statistics.median(row[name] for row in times) for name in contestants}


def fastest_peer(*data):
    def trial(make):
        pyro.clear_param_store()
        train = make(*data)
        return min(train(1), train(2), train(2))

    name = min(peers.PEERS, key=lambda name: trial(peers.PEERS[name]))
    pyro.clear_param_store()
    return name, peers.PEERS[name](*data)


def step_rows(name, budget, compile):
    """Our scales are learned by gradient here, as the peers' are. The default, natural variances, costs less."""
    net, shape = network(name)
    x, y = torch.rand(ROWS, *shape), torch.randint(net[-1].out_features, (ROWS,))

    def vcl(family, particles):
        return ours(net, x, y, cl.VCL, family, particles=particles, variances="learned", compile=compile)

    peer, train = fastest_peer(net, x, y, 1)
    families = {"full": cl.MeanField(), "neural": cl.MeanField(cl.NeuralScale()), "site": cl.Mixture(3, gate="site")}
    point = {"loop": peers.plain(net, x, y), "ours": ours(net, x, y, cl.Finetune, compile=compile)}
    took = seconds({peer: train} | {key: vcl(family, 1) for key, family in families.items()} | point, budget)
    yield "mean field, 1 particle", peer, took[peer], took["full"], 2
    yield "K=3, site gate, 1 particle", peer, took[peer], took["site"], 1
    yield "neural scale, 1 particle", "our full scale", took["full"], took["neural"], 1 / 1.5
    yield "fine-tuning", "a torch loop", took["loop"], took["ours"], 1 / 1.15

    peer, train = fastest_peer(net, x, y, 10)
    contestants = {peer: train, "full": vcl(cl.MeanField(), 10), "neural": vcl(families["neural"], 10)}
    for gate in GATES:
        contestants |= {gate: vcl(cl.Mixture(3, gate=gate), 10), (gate,): algorithm_1(net, x, y, 10, gate)}
    took = seconds(contestants, budget)
    yield "mean field, 10 particles", peer, took[peer], took["full"], 4
    yield "neural scale, 10 particles", "our full scale", took["full"], took["neural"], 1 / 1.5
    for gate in GATES:
        yield f"K=3, {gate} gate, 10 particles", "Algorithm 1", took[gate,], took[gate], 6
        yield f"K=3, {gate} gate, 10 particles", peer, took[peer], took[gate], 2


def prediction_rows(name, inputs=10_000, draws=100):
    """Of the peers, bayesian-torch has the least work around each pass. It takes its best size of chunk."""
    net, shape = network(name)
    x, y = torch.rand(inputs, *shape), torch.randint(net[-1].out_features, (inputs,))
    learner = cl.Learner(cl.BayesianNet(net), cl.VCL(cl.MeanField(), epochs=0.1)).update(x, y)
    theirs = peers.bayesian_torch_net(net)[0]

    @torch.no_grad()
    def peer(draws, rows):
        return [sum(theirs(chunk).softmax(-1) for _ in range(draws)) / draws for chunk in x.split(rows)]

    rows = min((256, 2000, inputs), key=lambda rows: clocked(peer, 1, rows))
    learner.predict(x[:100], draws=draws)
    took = clocked(peer, draws, rows), clocked(lambda: learner.predict(x, draws=draws))
    yield f"prediction, {inputs:,} x {draws} draws", "bayesian-torch", *took, 3


def clocked(action, *args):
    start = time.perf_counter()
    action(*args)
    return time.perf_counter() - start
