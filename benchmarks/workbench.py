"""Times every part of the library on a small and a large input, and measures memory: `python benchmarks/workbench.py`.

Give the names of some sections to run only those. It needs a Unix.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas
import torch
from PIL import Image
from steps import clocked

import pyro_cl as cl
from pyro_cl.experiments.page import png

SIZES = {"small": (500, [20, 30, 5]), "large": (20_000, [500, 300, 200, 10])}
FAMILIES = {
    "mean field": cl.MeanField(),
    "low-rank scale": cl.MeanField(cl.LowRankScale()),
    "neural scale": cl.MeanField(cl.NeuralScale()),
    "mixture": cl.Mixture(),
    "mixture from fits": cl.Mixture(init="fits"),
    "Kronecker": cl.Kronecker(),
    "Kronecker mixture": cl.Mixture(base=cl.Kronecker()),
    "low-rank covariance": cl.LowRankCovariance(),
    "full covariance": cl.FullCovariance(),
}
METHODS = {name: partial(cl.VCL, family) for name, family in FAMILIES.items()}
METHODS |= {kind.__name__: kind for kind in (cl.UCB, cl.Finetune, cl.EWC, cl.LwF, cl.IMM, cl.Bagging, cl.Joint)}
METHODS["k-center coreset"] = lambda **settings: cl.Coreset(cl.VCL(cl.MeanField(), **settings), 100, "k-center")


def show(title, rows):
    print(f"\n{title}\n{pandas.DataFrame(rows).T.round(2).to_string(na_rep='')}", flush=True)


def methods(folder):
    rows = {name: {} for name in METHODS}
    for size, (count, sizes) in SIZES.items():
        x, y, model = torch.rand(count, sizes[0]), torch.randint(sizes[-1], (count,)), cl.BayesianNet(cl.MLP(sizes))
        for name in [name for name in METHODS if size == "small" or name != "full covariance"]:
            learner = cl.Learner(model, METHODS[name](epochs=20_000 / count, batch_size=256)).update(x[:200], y[:200])
            actions = {"update": (learner.update, x, y), "predict": (learner.predict, x[:2000])}
            actions |= {"save": (learner.save, folder / "a.pt"), "load": (cl.Learner.load, folder / "a.pt", model)}
            rows[name] |= {(size, key): clocked(*action) for key, action in actions.items()}
    show("Seconds for a second task of 20,000 examples' steps, and for up to 2,000 rows x 100 draws", rows)


def write_files(folder, count, columns):
    x, y = np.random.rand(count, columns).astype("float32"), np.random.randint(4, size=count)
    frame = pandas.DataFrame(x).add_prefix("x").assign(label=y)
    folder.mkdir()
    frame.to_csv(folder / "a.csv", index=False)
    frame.to_parquet(folder / "a.parquet")
    np.savez(folder / "a.npz", x=x, y=y)
    for number, label in enumerate(y[: count // 20]):
        (place := folder / "images" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.randint(256, size=(64, 64, 3), dtype="uint8")).save(place / f"{number}.jpg")
    return folder


def files(folder):
    rows = {}
    for size, shape in {"1,000 x 10": (1000, 10), "100,000 x 50": (100_000, 50)}.items():
        own = write_files(folder / size, *shape)
        took = {name: clocked(cl.datasets.load, own / name, "label") for name in ("a.csv", "a.parquet")}
        took |= {name: clocked(cl.datasets.load, own / name) for name in ("a.npz", "images")}
        table = "--data", own / "a.csv", "--label", "label", "--hidden", "50", "--epochs", "1"
        took["pyro-cl run"] = command("run", *table, "--out", own / "run")[0]
        took["pyro-cl predict"] = command("predict", own / "run", own / "a.csv", "--head", "0")[0]
        took["pyro-cl compare"] = command("compare", *table, "--seeds", "1", "--out", own / "compare")[0]
        rows[size] = took
    show("Seconds to load a table, or a twentieth as many images, and for each command on the CSV", rows)
    show("Seconds to load", {"": {name: clocked(cl.datasets.load, name) for name in ("digits", "mnist", "notmnist")}})


def plots(_):
    rows, model = {}, cl.BayesianNet(cl.MLP([64, 20, 10]))
    for tasks in (3, 30):
        stream = cl.streams.permuted(cl.datasets.load("digits"), tasks, validation=0.1)
        report = cl.compare(model, {"VCL": cl.VCL(epochs=1)}, stream, seeds=2, draws=2)
        learners = [cl.Learner(model, method) for method in (cl.VCL(epochs=1), cl.IMM(epochs=1))]
        posteriors = [learners[0].update(task).posterior for task in stream]
        [learners[1].update(task) for task in stream]
        draw = {n: partial(getattr(cl.plots, n), report.results["VCL"][0]) for n in ("accuracy", "matrix", "elbo")}
        draw["reliability"] = partial(cl.plots.reliability, report.results["VCL"][0])
        draw |= {"site": partial(cl.plots.site, posteriors, "body.0.bias", 0)}
        draw |= {"alpha": partial(cl.plots.alpha, learners[1], stream)}
        rows[f"{tasks} tasks"] = {name: clocked(png, plot) for name, plot in draw.items()} | {
            "report": clocked(report.html)
        }
    show("Seconds for a picture", rows)


def scaling(_):
    stream, model = cl.streams.split(cl.datasets.load("digits")), cl.BayesianNet(cl.MLP([64, 100, 100, 2], heads=5))
    sweep = partial(cl.compare, model, {"mixture": cl.VCL(epochs=100)}, stream, seeds=6)
    show("Seconds for 6 runs", {"workers": {count: clocked(partial(sweep, workers=count)) for count in (1, 2)}})
    learner = cl.Learner(cl.BayesianNet(cl.MLP([100, 100, 10])), cl.VCL(epochs=1))
    x, y = torch.randn(600_000, 100), torch.randint(10, (600_000,))
    tasks = np.array([clocked(learner.update, x[:2000], y[:2000]) for _ in range(100)])
    took = {"tasks 1 to 10": tasks[:10].mean(), "tasks 91 to 100": tasks[90:].mean()}
    took |= {f"{rows:,} rows": clocked(learner.update, x[:rows], y[:rows]) for rows in (60_000, 600_000)}
    show("Seconds for a task", {"": took})


RESNET = """
import torch, torchvision, pyro_cl as cl
model = cl.BayesianNet(torchvision.models.resnet18(num_classes=10))
learner = cl.Learner(model, cl.VCL(cl.Mixture(2), epochs=5, batch_size=32))
x, y = torch.rand(128, 3, 64, 64), torch.randint(10, (128,))
learner.update(x, y).update(x, y).predict(x, draws=10)
"""


def memory(folder):
    permuted = "run", "--data", "mnist", "--stream", "permuted", "--hidden", "100", "100", "--guide"
    short = "--tasks", "20", "--epochs", "0.2", "--draws", "2"
    runs = {
        "10 permuted tasks, Kronecker's defaults": (*permuted, "kronecker"),
        "20 short ones, Kronecker": (*permuted, "kronecker", *short),
        "20 short ones, mixture": (*permuted, "mixture", *short),
        "3 short ones, 4 Kronecker": (*permuted, "mixture", "--base=kronecker", "--components=4", *short, "--tasks=3"),
    }
    rows = {name: command(*run, "--out", folder / name) for name, run in runs.items()}
    rows["ResNet-18, K=2, two tasks of 20 steps"] = measured(sys.executable, "-c", RESNET)
    show("Whole processes", {name: dict(zip(["seconds", "peak GB"], row, strict=True)) for name, row in rows.items()})


def command(*arguments):
    return measured(sys.executable, "-m", "pyro_cl", *arguments)


def measured(*arguments):
    """The seconds and the peak memory in GB of a process."""
    usage = []

    def run():
        process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, used = os.wait4(process.pid, 0)
        usage.append(used.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024))
        if status:
            raise RuntimeError(f"{arguments} failed.")

    return clocked(run), usage[0]


if __name__ == "__main__":
    # Memory comes first: a child's peak counts that of its parent when it was started.
    for section in (memory, methods, files, plots, scaling):
        if section.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                section(Path(scratch))
