import functools
import json

import filelock
import numpy as np
import pandas
import pyro
import pytest
import torch
from support import approx, regression, small_net, small_stream

import pyro_cl as cl
from pyro_cl.experiments.scores import calibration_error, score
from pyro_cl.models.prediction import ClassPrediction

METHOD = cl.VCL(cl.Mixture(2), epochs=3)


def test_each_metric_follows_its_formula():
    matrix = np.array([[0.8, 0.6, 0.5], [0.9, 0.7, 0.3], [0.6, 0.75, 1.0]])
    result = cl.Result(matrix, np.array([0.5, 0.4, 0.5]), 0.0, None, None, "", list("abc"), 0, 0.0, {}, [])
    assert result.acc == approx((0.6 + 0.75 + 1) / 3)
    assert result.bwt == approx((-0.2 + 0.05) / 2)
    assert result.forgetting == approx((0.3 - 0.05) / 2)
    assert result.forward_transfer == approx((0.2 - 0.2) / 2)


def test_scores_by_hand():
    probs = torch.tensor([[0.9, 0.05, 0.05], [0.9, 0.08, 0.02], [0.1, 0.3, 0.6]])
    prediction, y = ClassPrediction(probs.log(), torch.zeros(3)), torch.tensor([0, 1, 2])
    found = score(prediction, y)
    assert (found.accuracy, found.nll) == (approx(2 / 3), approx(-np.log([0.9, 0.08, 0.6]).mean()))
    assert calibration_error(np.array(found.bins)) == approx((2 * 0.4 + 0.4) / 3)
    within = score(ClassPrediction(probs[1:].log(), torch.zeros(2)), y[1:], among=[1, 2])
    assert (within.accuracy, within.nll) == (1.0, approx(-np.log([0.8, 2 / 3]).mean()))


def test_a_run_is_a_learner_scored_after_each_task_and_records_how():
    stream, model = small_stream(), small_net(2)
    result, learner = cl.run(model, METHOD, stream, seed=4), cl.Learner(model, METHOD, seed=4)
    for i, task in enumerate(stream):
        learner.update(task)
        for j, old in enumerate(stream.tasks[: i + 1]):
            right = learner.predict(old.test.x, old.head, draws=30).mode == old.test.y
            assert result.accuracy_matrix[i, j] == approx(right.float().mean().item())
    assert (result.scenario, result.config["seed"]) == ("task-incremental", 4)
    assert result.config["versions"]["torch"] == torch.__version__.partition("+")[0]
    resolved = result.config["resolved"][0]
    assert (resolved["epochs"], resolved["batch_size"], resolved["family"]["gate"]) == (3, 256, METHOD.family.gate)
    assert resolved["lr"] > 0


def test_your_own_model_runs_on_a_stream():
    x = torch.randn(200, 2)
    stream = cl.streams.permuted(cl.datasets.load((x, x.sum(1) + 0.5 * torch.randn(200))), tasks=2)
    result = cl.run(regression, cl.VCL(cl.MeanField()), stream)
    assert result.acc > 0.75
    assert 0.8 < result.coverage <= 1


def test_a_finished_run_is_read_back_and_its_json_is_strict(tmp_path):
    first, again = (cl.run(small_net(2), METHOD, small_stream(), out=tmp_path) for _ in range(2))
    assert (again.seconds, again.metrics()) == (first.seconds, first.metrics())
    content = json.loads((tmp_path / "result.json").read_text(), parse_constant=pytest.fail)
    assert content.keys() >= {"accuracy_matrix", "acc", "bwt", "seconds", "config"}


def test_a_folder_with_another_experiment_or_writer_is_refused(tmp_path):
    cl.run(small_net(2), METHOD, small_stream(), out=tmp_path / "a")
    before = (tmp_path / "a" / "checkpoint.pt").read_bytes()
    with pytest.raises(ValueError, match="its seed is 0, not 1"):
        cl.run(small_net(2), METHOD, small_stream(), 1, out=tmp_path / "a")
    changed = small_stream()
    changed[0].train.inputs[0, 0] += 1
    with pytest.raises(ValueError, match="fingerprint data"):
        cl.run(small_net(2), METHOD, changed, out=tmp_path / "a")
    with filelock.FileLock(tmp_path / "a" / ".lock"), pytest.raises(ValueError, match="Another process"):
        cl.run(small_net(2), METHOD, small_stream(), out=tmp_path / "a")
    assert (tmp_path / "a" / "checkpoint.pt").read_bytes() == before
    (tmp_path / "result.json").write_text("mine")
    with pytest.raises(ValueError, match="from something else"):
        cl.run(small_net(2), METHOD, small_stream(), out=tmp_path)


@pytest.mark.parametrize(
    ("model", "stream", "options", "message"),
    [
        (small_net(), small_stream(), {}, "heads=2"),
        (small_net(), small_stream(scenario="class"), {}, "label 2, which is out of range"),
        (small_net(2), small_stream(), {"score_on": "validation"}, "no validation examples"),
    ],
)
def test_a_model_that_does_not_fit_the_stream_is_refused(model, stream, options, message):
    with pytest.raises(ValueError, match=message):
        cl.run(model, METHOD, stream, **options)


def test_an_own_model_with_other_numbers_is_another_experiment(tmp_path):
    def model(x, y=None, width=1.0):
        slope = pyro.sample("slope", pyro.distributions.Normal(0.0, width))
        pyro.sample("y", pyro.distributions.Normal(x @ torch.ones(1) * slope, 1.0).to_event(1), obs=y)

    x = np.random.randn(60)
    stream = cl.streams.by_column(cl.datasets.load(pandas.DataFrame({"x": x, "y": 2 * x, "t": [0, 1] * 30}), "y"), "t")
    assert cl.run(model, cl.VCL(), stream, out=tmp_path).acc > 0.95
    with pytest.raises(ValueError, match="fingerprint model"):
        cl.run(functools.partial(model, width=0.01), cl.VCL(), stream, out=tmp_path)
