import gc
import itertools
import random
import weakref

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from support import normal_mean
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pyro_cl as cl
from pyro_cl.methods import loop, predictive
from pyro_cl.methods.state import tensors_in
from pyro_cl.replay.program import Program
from pyro_cl.replay.replayed import Replayed


@pytest.fixture(autouse=True)
def double_precision():
    """Training would blow float32's rounding up until it could hide a fault."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def replays(monkeypatch):
    """Grows by one for each replayed step."""
    steps, call = [], Program.__call__
    monkeypatch.setattr(Program, "__call__", lambda *args: steps.append(1) or call(*args))
    return steps


def assert_replay_changes_nothing(monkeypatch, learn, tolerance=1e-6):
    first = learn()
    monkeypatch.setattr(loop, "LEAST_REPLAYED", 10**9)
    second = learn()
    assert_close(list(tensors_in(first.state)), list(tensors_in(second.state)), rtol=tolerance, atol=tolerance / 100)
    for own, other in zip(first.history, second.history, strict=True):
        assert own["log"] == [pytest.approx(row, rel=tolerance) for row in other["log"]]


def two_tasks(net, method, shape=(6,), likelihood="categorical"):
    torch.manual_seed(0)
    learner = cl.Learner(cl.BayesianNet(net(), likelihood), method)
    for x in torch.randn(2, 50, *shape):  # in batches of two sizes
        learner.update(x, x.flatten(1)[:, :3].argmax(1) if likelihood == "categorical" else x[:, :3])
    return learner


TRAINING = {"epochs": 10, "batch_size": 20}
METHODS = {
    "mean field": cl.VCL(cl.MeanField(), variances="learned", particles=3, **TRAINING),
    "natural variances": cl.VCL(cl.MeanField(), **TRAINING),
    "natural low-rank scale": cl.VCL(cl.MeanField(cl.LowRankScale(1)), **TRAINING),
    "annealed weight gate": cl.VCL(cl.Mixture(2, temperature=(1.0, 0.1)), **TRAINING),
    "neural site gate": cl.VCL(cl.Mixture(2, cl.NeuralScale(1), gate="site"), variances="learned", **TRAINING),
    "sampled KL": cl.VCL(cl.Mixture(2, gate="network", estimator="straight-through"), kl="sampled", **TRAINING),
    # One direction of a rotated softmax head has no gradient but rounding, which Adam would blow up.
    "Kronecker mixture": cl.VCL(cl.Mixture(2, base=cl.Kronecker()), optimizer="sgd", lr=0.01, **TRAINING),
    "UCB": cl.UCB(cl.MeanField(), **TRAINING),
    "EWC": cl.EWC(**TRAINING),
    "LwF": cl.LwF(**TRAINING),
    "IMM": cl.IMM(**TRAINING),
}


@pytest.mark.parametrize("method", METHODS)
def test_a_replayed_fit_equals_one_that_runs_every_step_in_full(monkeypatch, replays, method):
    assert_replay_changes_nothing(monkeypatch, lambda: two_tasks(lambda: cl.MLP([6, 12, 3]), METHODS[method]))
    assert len(replays) == 2 * (30 - 3)


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout(0.2))
        self.last = nn.Linear(16, 3)

    def forward(self, x):
        return self.last(self.features(x).view(len(x), -1))


@pytest.mark.parametrize("method", ["mean field", "EWC"])
def test_a_users_own_network_is_replayed_with_its_statistics_and_dropout(monkeypatch, replays, method):
    assert_replay_changes_nothing(monkeypatch, lambda: two_tasks(Viewing, METHODS[method], (2, 4, 4)))
    assert replays


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.recurrent = nn.Embedding(9, 8), nn.GRUCell(8, 8)
        self.attention, self.last = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, x):
        return self.last(self.recurrent(self.attention(self.words(x.abs().long())).mean(1)))


@pytest.mark.parametrize(("net", "shape"), [(Sequences, (5,)), (Viewing, (2, 4, 4))])
def test_the_kernels_that_only_float32_has_are_replayed_alike(monkeypatch, replays, net, shape):
    torch.set_default_dtype(torch.float32)
    method = cl.Finetune(optimizer="sgd", lr=0.01, **TRAINING)
    assert_replay_changes_nothing(monkeypatch, lambda: two_tasks(net, method, shape), tolerance=1e-4)
    assert replays


def test_a_regression_is_replayed_with_its_changing_noise(monkeypatch, replays):
    method = METHODS["natural variances"]
    assert_replay_changes_nothing(monkeypatch, lambda: two_tasks(lambda: cl.MLP([6, 12, 3]), method, (6,), "gaussian"))
    assert replays


def counted(module, _):
    module.calls += 1
    return module.calls > 15


def in_a_closure():
    calls = []
    return lambda *_: calls.append(1) or len(calls) > 15


def from_an_iterator():
    counter = itertools.count()
    return lambda *_: next(counter) > 15


def from_a_generator():
    generator = np.random.default_rng(0)
    return lambda *_: generator.random() < 0.2


def imported_late(*_):
    import random as late

    return late.random() < 0.2


SWITCHES = {
    "an attribute": lambda: counted,
    "a closure": in_a_closure,
    "an iterator": from_an_iterator,
    "random": lambda: lambda *_: random.random() < 0.2,
    "numpy": lambda: lambda *_: np.random.rand() < 0.2,
    "numpy's generator": from_a_generator,
    "a late import": lambda: imported_late,
    "torch's generator": lambda: lambda *_: torch.rand(()) < 0.2,
    "the batch": lambda: lambda _, x: x[0, 0] > 0.5,
    "the batch as a list": lambda: lambda _, x: x.tolist()[0][0] > 0.5,
    "the batch in numpy": lambda: lambda _, x: np.sign(x)[0, 0] > 0,
    "a mask's size": lambda: lambda _, x: len(x[x > 1]) % 2,
}


class Switching(nn.Module):
    def __init__(self, switch):
        super().__init__()
        self.first, self.extra, self.last = nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.switch, self.calls = switch, 0

    def forward(self, x):
        hidden = self.first(x).tanh()
        return self.last(self.extra(hidden) if self.switch(self, x) else hidden)


@pytest.mark.filterwarnings("ignore:__array_wrap__")
@pytest.mark.parametrize("switch", SWITCHES)
def test_a_network_whose_structure_changes_is_never_replayed(monkeypatch, replays, switch):
    method = cl.Finetune(**TRAINING)
    assert_replay_changes_nothing(monkeypatch, lambda: two_tasks(lambda: Switching(SWITCHES[switch]()), method))
    assert not replays


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return self[2](checkpoint(self[1], self[0](x), use_reentrant=False))


def test_a_network_that_rewinds_the_generator_is_never_replayed(monkeypatch, replays):
    def net():
        return Checkpointed(nn.Linear(6, 8), nn.Dropout(), nn.Linear(8, 3))

    assert_replay_changes_nothing(monkeypatch, lambda: two_tasks(net, cl.Finetune(**TRAINING)))
    assert not replays


def regression(x, y):
    weights = pyro.sample("weights", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    noise = pyro.sample("noise", dist.Gamma(2.0, 2.0))
    with pyro.plate("data", len(x), subsample_size=20) as rows:
        pyro.sample("y", dist.Normal(x[rows] @ weights, noise), obs=y[rows])


@pytest.mark.parametrize("family", [cl.MeanField(), cl.FullCovariance(), cl.Mixture(2)])
def test_a_users_own_model_is_replayed_with_new_subsamples(monkeypatch, replays, family):
    x = torch.randn(60, 2)
    method = cl.VCL(family, epochs=30, lr=0.02, particles=2)
    assert_replay_changes_nothing(
        monkeypatch, lambda: cl.Learner(regression, method).update(x, x.sum(1)).update(x, x[:, 0])
    )
    assert replays


def test_a_quasi_newton_fit_is_replayed_on_its_fixed_noise(replays):
    y = torch.tensor([1.0, 2.0, 6.0])
    found = cl.Learner(normal_mean, cl.VCL(cl.MeanField())).update(y).posterior["mean"]
    assert replays
    plain = cl.Learner(lambda y: random and normal_mean(y), cl.VCL(cl.MeanField())).update(y).posterior["mean"]
    assert_close((found.mean, found.stddev), (plain.mean, plain.stddev), rtol=1e-5, atol=0)


def test_an_own_model_that_counts_its_calls_is_never_replayed(replays):
    calls = [0]

    def model(y):
        calls[0] += 1
        mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
        pyro.sample("y", dist.Normal(mean + (3.0 if calls[0] > 50 else 0.0), 0.1), obs=y)

    learner = cl.Learner(model, cl.VCL(cl.MeanField(), epochs=400, lr=0.1)).update(torch.tensor(1.0))
    assert learner.posterior["mean"].mean.item() == pytest.approx(-2.0, abs=0.1)
    assert not replays


def test_work_that_is_kept_between_steps_follows_the_tensors_behind_it():
    offset, switch, total = torch.ones(3), torch.tensor(True), torch.zeros(())

    def function(x):
        total.add_(1)
        shifted = offset.exp()
        early = x * shifted
        literal = torch.tensor([1.0, 2.0, 3.0]).add_(x)
        return {"value": early + shifted.mul_(2) + literal + (offset.sin() if switch else 0)}

    replayed = Replayed(function, [], None)
    for step, x in enumerate(torch.randn(8, 3)):
        offset += step == 4
        if step == 6:
            switch.fill_(False)
        expected = (x + 2) * offset.exp() + torch.arange(1, 4) + x + switch * offset.sin()
        assert_close(replayed(x.clone())["value"], expected)
    assert total == 8


def test_a_tasks_optimiser_is_freed_without_the_garbage_collector(monkeypatch):
    moments, step = [], torch.optim.Adam.step

    def watched(self):
        step(self)
        moments.extend(weakref.ref(state["exp_avg"].untyped_storage()) for state in self.state.values())

    two_tasks(lambda: cl.MLP([6, 12, 3]), METHODS["mean field"])  # A first import keeps its callers' frames.
    monkeypatch.setattr(torch.optim.Adam, "step", watched)
    gc.disable()
    try:
        two_tasks(lambda: cl.MLP([6, 12, 3]), METHODS["mean field"])
        assert moments
        assert not any(moment() is not None for moment in moments)
    finally:
        gc.enable()


def test_a_compiled_fit_equals_an_uncompiled_one():
    def learn(compile):
        x = torch.randn(64, 6, generator=torch.Generator().manual_seed(0))
        method = cl.VCL(cl.MeanField(), epochs=25, variances="learned", compile=compile)
        return list(tensors_in(cl.Learner(cl.BayesianNet(cl.MLP([6, 3])), method).update(x, x[:, :3].argmax(1)).state))

    assert_close(learn(True), learn(False), rtol=1e-6, atol=1e-8)


FOLDS = {
    "a product in a sum": lambda x, y: x + x.exp() * (y * 3),
    "a matrix product in a sum": lambda x, y: x @ y + y.exp(),
    "an outer product": lambda x, y: x[:, :1].contiguous() @ y[:1] * 1,
    "a scaled divisor": lambda x, y: x / (y.exp() * 4),
    "a transposed term": lambda x, y: (x.T + x * y).T.flatten() + (x.T * y.T + x).flatten(),
    "a broadcast term": lambda x, y: x + x[0] * y[0],
    "a product that is read twice": lambda x, y: (product := x * y) + x + product.exp(),
    "a factor that changes before the sum": lambda x, y: (factor := x.exp()) * y + factor.add_(1),
    "a product that changes before the sum": lambda x, y: x + (x * y).add_(1),
    "a copy": lambda x, y: x.clone().T.sin() + (y * 1).pow(1)[0],
    "a copy that changes": lambda x, y: (first := x.exp()).clone().add_(y) * first,
    "a copy whose original changes": lambda x, y: (first := x.exp()).clone() * first.add_(y),
    "factors of another type": lambda x, y: x + (y > 0) * (x > 0) + (x > 0) * 2 * y,
    "a result in a reshaped argument": lambda x, y: torch.addcmul(y[0, :2], x.view(8, 2), (x @ y).view(8, 2)).relu(),
}


@pytest.mark.parametrize("fold", FOLDS)
def test_operations_that_a_replay_folds_together_keep_their_result(replays, fold):
    replayed = Replayed(lambda x, y: {"value": FOLDS[fold](x, y)}, [], None)
    for x, y in torch.randn(4, 2, 4, 4):
        assert_close(replayed(x.clone(), y.clone())["value"], FOLDS[fold](x, y))
    assert len(replays) == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("family", [cl.MeanField(), cl.Kronecker()])
def test_a_replayed_prediction_equals_one_that_runs_every_draw_in_full(monkeypatch, replays, family, mode):
    learner = two_tasks(lambda: cl.MLP([6, 12, 3]), cl.VCL(family, epochs=1))
    with mode():
        x = torch.randn(2500, 6)  # in three chunks of two sizes
        first = learner.predict(x)
        assert replays
        monkeypatch.setattr(predictive, "LEAST_REPLAYED", 10**9)
        assert_close(first.log_probs, learner.predict(x).log_probs)


def test_a_recording_holds_none_of_its_results():
    alive = []

    def function(x):
        first = weakref.ref(x.exp().untyped_storage())
        alive.append(first() is not None)
        return {"value": x.sin().cos()}

    replayed = Replayed(function, [], None)
    for x in torch.randn(3, 5):
        assert_close(replayed(x.clone())["value"], x.sin().cos())
    assert alive == [False, False]
