"""Times pyro-cl beside its peers, in one run on a quiet machine: `python benchmarks/speed.py [784,100,100,10 ...]`.

Our steps are timed through `Learner.update` on a second task, set-up included, with scales learned by
gradient as the peers' are. Rounds alternate between the contestants, and each keeps its median.
"""

import argparse
import itertools
import statistics
import time
from functools import partial

import pandas
import peers
import torch

import pyro_cl as cl

ROWS = 40 * peers.BATCH
DIRECT = {"Algorithm 1, Pyro's gate": peers.pyro_gate, "Algorithm 1, handmade gate": peers.handmade_gate}


def ours(method, sizes, x, y, **settings):
    def train(steps):
        learner.method = method(epochs=steps * peers.BATCH / len(x), batch_size=peers.BATCH, **settings)
        learner.update(x, y)

    learner = cl.Learner(cl.BayesianNet(cl.MLP(sizes)), method(**settings))
    return train


def vcl(family, sizes, x, y, particles):
    return ours(partial(cl.VCL, family), sizes, x, y, particles=particles, variances="learned")


def milliseconds(contestants, seconds, rounds=3):
    """Per step, for each contestant."""

    def timed(train, steps):
        start = time.perf_counter()
        train(steps)
        return (time.perf_counter() - start) / steps

    for train in contestants.values():
        train(3)
    steps = {name: max(3, round(seconds / timed(train, 8))) for name, train in contestants.items()}
    times = [{name: timed(train, steps[name]) for name, train in contestants.items()} for _ in range(rounds)]
    return {name: 1e3 * statistics.median(row[name] for row in times) for name in contestants}


def comparisons(sizes, seconds):
    """Rows of: the work, what it is held against, their time and ours."""
    x, y = torch.rand(ROWS, sizes[0]), torch.randint(sizes[-1], (ROWS,))
    for particles in (1, 10):
        data = sizes, x, y, particles
        gates = [] if particles == 1 else ["weight", "site", "network"]
        contestants = {"bayesian-torch": peers.bayesian_torch(*data), "stock Pyro": peers.stock_pyro(*data)}
        contestants["mean field"] = vcl(cl.MeanField(), *data)
        for gate in gates:
            contestants[gate] = vcl(cl.Mixture(3, gate=gate), *data)
            contestants |= {(gate, name): peers.algorithm_1(*data, gate, draw) for name, draw in DIRECT.items()}
        ms = milliseconds(contestants, seconds)
        for peer in ("bayesian-torch", "stock Pyro"):
            yield f"mean field, {particles} particles", peer, ms[peer], ms["mean field"]
        for gate, name in itertools.product(gates, DIRECT):
            yield f"K=3, {gate} gate, {particles} particles", name, ms[gate, name], ms[gate]

    ms = milliseconds({"loop": peers.plain(sizes, x, y), "ours": ours(cl.Finetune, sizes, x, y)}, seconds)
    yield "fine-tuning", "a torch loop", ms["loop"], ms["ours"]
    model = cl.BayesianNet(cl.MLP(sizes))
    fisher = milliseconds({"fisher": lambda steps: [cl.fisher(model, x) for _ in range(steps)]}, 0)["fisher"]
    yield f"Fisher of {ROWS:,} rows", "an epoch of that loop", ms["loop"] * ROWS / peers.BATCH, fisher


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["784,100,100,10"])
    parser.add_argument("--seconds", type=float, default=1.0, help="for each contestant in each round")
    options = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, batches of {peers.BATCH}")
    for shape in options.shapes:
        rows = comparisons([int(size) for size in shape.split(",")], options.seconds)
        table = pandas.DataFrame(rows, columns=[shape, "against", "their ms", "our ms"])
        print(table.assign(ratio=table["their ms"] / table["our ms"]).round(2).to_string(index=False), end="\n\n")


if __name__ == "__main__":
    main()
