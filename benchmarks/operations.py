"""Where the time of a replayed step goes, by kind of operation: `python benchmarks/operations.py [NETWORK]`."""

import collections
import re
import statistics
import sys
import time
from unittest import mock

import pandas
import steps
import torch

import pyro_cl as cl
from pyro_cl.replay.source import Source

STEPS, SMALL = 60, 20e-6
KINDS = {"products": r"mm\b|mv\b|convolution", "optimiser": "_fused_|_foreach_", "noise": "rand|embedding"}
CASES = {
    "mean field, 1 particle": (cl.MeanField(), 1),
    "mean field, 10 particles": (cl.MeanField(), 10),
    "neural scale, 1 particle": (cl.MeanField(cl.NeuralScale()), 1),
    "K=3, site gate, 1 particle": (cl.Mixture(3, gate="site"), 1),
    "K=3, site gate, 10 particles": (cl.Mixture(3, gate="site"), 10),
    "K=3, weight gate, 10 particles": (cl.Mixture(3, gate="weight"), 10),
    "Kronecker, 1 particle": (cl.Kronecker(), 1),
}


def timed_lines(train):
    """Each operation that a step replays, with its median seconds."""
    times, function = collections.defaultdict(list), Source.function

    def clocked(source):
        def around(match):
            name = re.sub(r"constant\d+", lambda constant: str(source.constants[constant[0]]), match[0])
            return f" start = clock()\n{match[0]}\n times[{id(source), name}].append(clock() - start)"

        text = re.sub(r"(?m)^ \S.* = .*$", around, source.text)
        return function(Source(text, source.tensors, source.constants | {"clock": time.perf_counter, "times": times}))

    with mock.patch.object(Source, "function", clocked):
        train(STEPS)
    return [(line, statistics.median(took)) for (_, line), took in times.items() if len(took) >= STEPS]


def kind_of(line, seconds):
    named = (kind for kind, pattern in KINDS.items() if re.search(pattern, line))
    return "small operations" if seconds < SMALL else next(named, "other passes over memory")


if __name__ == "__main__":
    net, shape = steps.network(sys.argv[1] if sys.argv[1:] else "784-100-100-10")
    x, y, rows = torch.rand(steps.ROWS, *shape), torch.randint(net[-1].out_features, (steps.ROWS,)), {}
    for case, (family, particles) in CASES.items():
        lines = timed_lines(steps.ours(net, x, y, cl.VCL, family, particles=particles, variances="learned"))
        rows[case] = collections.Counter(operations=len(lines))
        for line, seconds in lines:
            rows[case][kind_of(line, seconds)] += 1000 * seconds
    print(f"Milliseconds in one step\n{pandas.DataFrame(rows).T.round(1).to_string()}")
