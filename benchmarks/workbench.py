"""How `compare` scales over workers, and a learner over rows and tasks: `python benchmarks/workbench.py`."""

import resource
import time

import torch

import pyro_cl as cl


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def workers():
    stream, model = cl.streams.split(cl.datasets.load("digits")), cl.BayesianNet(cl.MLP([64, 100, 100, 2], heads=5))
    methods = {"mixture": cl.VCL(cl.Mixture(3), epochs=100)}
    one, two = (seconds(lambda n=n: cl.compare(model, methods, stream, seeds=8, workers=n)) for n in (1, 2))
    print(f"8 runs: {one:.1f} s on one worker, {two:.1f} s on two with their start-up, {one / two:.2f}x")


def growth():
    model, method = cl.BayesianNet(cl.MLP([100, 100, 10])), cl.VCL(cl.Mixture(3), epochs=1)
    learner, x, y = cl.Learner(model, method), torch.randn(600_000, 100), torch.randint(10, (600_000,))
    for first, last in ((1, 10), (11, 90), (91, 100)):
        tasks = range(first, last + 1)
        each = seconds(lambda tasks=tasks: [learner.update(x[:2000], y[:2000]) for _ in tasks]) / len(tasks)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"tasks {first} to {last}: {each:.3f} s each, peak memory {peak:.0f} MB")
    for rows in (60_000, 600_000):
        print(f"{rows:,} rows: {seconds(lambda rows=rows: learner.update(x[:rows], y[:rows])):.1f} s")


if __name__ == "__main__":
    growth()
    workers()
