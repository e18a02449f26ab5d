import random

import numpy as np
import pandas
import pyro
import pyro.distributions as dist
import pytest
import torch
from support import approx, blobs, same_state, small_net
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import pyro_cl as cl
from pyro_cl.methods.state import tensors_in

METHOD = cl.VCL(cl.Mixture(2), epochs=5)
X, Y = torch.linspace(-1, 1, 80).view(20, 4), torch.arange(20) % 2


def trained(method=METHOD, heads=2, seed=0):
    return cl.Learner(small_net(heads), method, seed).update(X, Y, head=0)


def test_one_seed_gives_one_result_and_another_redraws_the_weights():
    first, again, other = (trained(seed=seed) for seed in (0, 0, 1))
    assert same_state(first.state, again.state)
    assert torch.equal(first.predict(X, head=0).probs, again.predict(X, head=0).probs)
    assert (first.posterior["body.0.weight"].mean - other.posterior["body.0.weight"].mean).abs().mean() > 0.1


def test_interleaved_learners_on_one_model_equal_separate_ones():
    model = small_net(2, point=["*.bias"])
    first, second = (cl.Learner(model, METHOD, seed) for seed in (0, 1))
    for head in (0, 1):
        first.update(X, Y, head).predict(X, head)
        second.update(-X, Y, head)
    alone = cl.Learner(small_net(2, point=["*.bias"]), METHOD, 0).update(X, Y, 0).update(X, Y, 1)
    assert same_state(first.state, alone.state)


def test_a_learner_leaves_global_state_alone():
    model = small_net(point=["*.bias"])
    mine = pyro.param("mine", torch.ones(2))
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1], pyro.settings.get()
    cl.Learner(model, METHOD).update(X, Y).predict(X)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (random.getstate(), pyro.settings.get()) == (before[1], before[3])
    assert (np.random.get_state()[1] == before[2]).all()
    assert list(pyro.get_param_store().keys()) == ["mine"]
    assert pyro.param("mine") is mine


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
def test_an_interrupted_update_leaves_the_learner_as_it_was(failure):
    calls_left = [float("inf")]

    def likelihood(outputs):
        calls_left[0] -= 1
        if calls_left[0] < 0:
            raise failure
        return dist.Categorical(logits=outputs)

    learner, twin = (
        cl.Learner(small_net(likelihood=likelihood, point=["*.bias"]), METHOD).update(X, Y) for _ in range(2)
    )
    calls_left[0] = 5
    with pytest.raises(failure):
        learner.update(X, Y)
    assert len(learner.history) == 1
    assert same_state(learner.state, twin.state)
    calls_left[0] = float("inf")
    assert same_state(learner.update(X, Y).state, twin.update(X, Y).state)


@pytest.mark.parametrize(
    ("x", "y", "head", "message"),
    [
        (X[:, :3], Y, 0, r"shape \(3,\)"),
        (X, Y[:5], 0, "one row per example"),
        (X, Y * 2, 0, "label 2, which is out of range"),
        (X, -Y, 0, "label -1, which is out of range"),
        (X, Y / 2, 0, "label 0.5"),
        (X, torch.eye(2)[Y], 0, "not one-hot"),
        (X.index_fill(0, torch.tensor([7]), torch.nan), Y, 0, "NaN or infinity, first in row 7"),
        (X[:0], Y[:0], 0, "empty"),
        (X, Y, 2, "Unknown head 2"),
        (X, Y, -1, "Unknown head -1"),
        (X, Y, None, "heads 0 to 1"),
        (X, None, 0, "needs targets"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(x, y, head, message):
    learner = trained()
    with pytest.raises(ValueError, match=message):
        learner.update(x, y, head=head)
    assert same_state(learner.state, trained().state)


@pytest.mark.parametrize("method", [cl.VCL(cl.MeanField(), epochs=2), cl.Finetune(epochs=2)])
def test_a_loss_that_is_not_finite_names_the_site_and_task(method):
    learner = cl.Learner(cl.BayesianNet(cl.MLP([4, 1]), "gaussian"), method).update(X, X[:, 0])
    with pytest.raises(FloatingPointError, match=r"task 2 .* site '"):
        learner.update(X, 1e30 * X[:, 0])


def test_predictions_need_a_trained_head_and_fitting_inputs():
    with pytest.raises(ValueError, match="learned nothing"):
        cl.Learner(small_net(), METHOD).predict(X)
    with pytest.raises(ValueError, match="Head 1 has learned no task"):
        trained().predict(X, head=1)
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        trained().predict(X[:, :2], head=0)
    with pytest.raises(ValueError, match="device 'cuda:99'"):
        cl.Learner(small_net(), METHOD, device="cuda:99")


@pytest.mark.parametrize(
    "family", [cl.MeanField(), cl.Kronecker(), cl.Mixture(2, estimator="exact"), cl.FullCovariance()]
)
def test_a_prediction_equals_a_plain_loop_over_posterior_draws(family):
    model = small_net(prior_scale=1.0)
    learner = cl.Learner(model, cl.VCL(family, epochs=5, kl_weight=1.0, init_scale=0.5)).update(X, Y)
    draws, prediction = learner.posterior.sample([4000]), learner.predict(X, draws=4000)
    probs = torch.vmap(lambda weights: torch.func.functional_call(model.net, weights, (X,)).softmax(-1))(draws)
    entropy, noise = dist.Categorical(probs.mean(0)).entropy(), dist.Categorical(probs).entropy().mean(0)
    assert torch.allclose(prediction.probs, probs.mean(0), atol=0.025)
    assert torch.allclose(prediction.entropy, entropy, atol=0.02)
    assert torch.allclose(prediction.mutual_information, entropy - noise, atol=0.02)
    assert prediction.mutual_information.min() > 0.005


def test_sequential_vcl_on_a_linear_network_recovers_the_conjugate_posterior():
    x = torch.randn(300, 1)
    y = 2 * x[:, 0] + torch.randn(300)
    model = cl.BayesianNet(nn.Linear(1, 1, bias=False), cl.likelihoods.Gaussian(noise=1.0), prior_scale=1.0)
    learner = cl.Learner(
        model, cl.VCL(cl.MeanField(), epochs=400, lr=0.05, kl_weight=1.0, variances="learned", particles=4)
    )
    for rows in torch.arange(300).split(100):
        learner.update(x[rows], y[rows])
    precision = 1 + x.square().sum()
    assert learner.posterior["weight"].mean.item() == approx(x[:, 0] @ y / precision, abs=0.02)
    assert learner.posterior["weight"].stddev.item() == approx(precision**-0.5, rel=0.05)


# Intervals do not count forgetting, and a diagonal guide forgets more.
@pytest.mark.parametrize(("family", "least", "error"), [(cl.Mixture(3), 0.8, 0.45), (cl.Kronecker(), 0.85, 0.3)])
def test_regression_intervals_cover_on_a_stream(family, least, error):
    def sample(rows, low, high):
        x = low + (high - low) * torch.rand(rows, 1)
        return x, (2 * x[:, 0]).sin() + 0.2 * torch.randn(rows)

    learner = cl.Learner(cl.BayesianNet(cl.MLP([1, 50, 50, 1]), "gaussian"), cl.VCL(family))
    for low in (-1.5, -0.5, 0.5):
        learner.update(*sample(300, low, low + 1))
    x, y = sample(2000, -1.5, 1.5)
    prediction = learner.predict(x)
    low, high = prediction.interval(0.9)
    assert prediction.mean.shape == prediction.stddev.shape == y.shape
    assert least <= ((low < y) & (y < high)).float().mean() <= 0.95
    assert (prediction.mean - y).std() < error


@pytest.mark.parametrize(
    ("likelihood", "truth"),
    [
        ("bernoulli", dist.Bernoulli(0.8)),
        ("poisson", dist.Poisson(3.0)),
        (lambda out: dist.Laplace(out, 1.0), dist.Laplace(2.0, 1.0)),
    ],
)
def test_other_likelihoods_find_the_mean(likelihood, truth):
    y = truth.sample([1000, 1])
    learner = cl.Learner(cl.BayesianNet(nn.Linear(4, 1), likelihood), cl.VCL(cl.MeanField(), epochs=40, lr=0.1))
    prediction = learner.update(torch.randn(1000, 4), y).predict(torch.zeros(3, 4))
    assert prediction.mean.shape == (3, 1)
    assert prediction.mean[0].item() == approx(truth.mean, rel=0.08)
    assert prediction.stddev[0].item() == approx(truth.stddev, rel=0.08)


def test_arrays_datasets_and_loaders_give_the_same_result_as_tensors():
    expected = trained().state
    padded = TensorDataset(torch.cat([X, 99 + X]), torch.cat([Y, Y]))
    for data in [
        (X.double().numpy(), Y.numpy()),
        (TensorDataset(X, Y),),
        (DataLoader(padded, 7, sampler=SubsetRandomSampler(range(20)), drop_last=True),),
    ]:
        assert same_state(cl.Learner(small_net(2), METHOD).update(*data, head=0).state, expected)


def test_frames_and_text_labels_come_back_as_they_went_in(tmp_path):
    x, y = blobs(100, 2)
    frame = pandas.DataFrame(
        {"Height": 1e4 + 50 * x[:, 0].numpy(), "b": x[:, 1].numpy(), "kind": ["p", "p", "q", "q"] * 25}
    )
    labels = np.array(["dog", "cat"])[y]
    cl.Learner(small_net(), cl.Finetune(lr=0.02, epochs=50)).update(frame, labels).save(tmp_path / "run.pt")
    shuffled = frame.rename(columns=str.upper)[["KIND", "B", "HEIGHT"]].assign(extra="ignored")
    assert (
        np.array(cl.Learner.load(tmp_path / "run.pt", small_net()).predict(shuffled).labels) == labels
    ).mean() > 0.95


def test_a_learners_state_under_vcl_is_flat_in_the_number_of_tasks():
    for family in (cl.Mixture(2), cl.Kronecker()):
        learner = cl.Learner(small_net(), cl.VCL(family, epochs=1))
        sizes = [sum(t.numel() for t in tensors_in(learner.update(X, Y).state)) for _ in range(4)]
        assert len(set(sizes)) == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("method", [cl.VCL(cl.Mixture(2), lr=0.02), cl.VCL(cl.Kronecker()), cl.IMM(), cl.EWC()])
def test_a_learner_on_cuda_learns_and_loads_on_the_cpu(method, tmp_path):
    model, (x, y) = small_net(2), blobs(200)
    learner = cl.Learner(model, method, device="cuda").update(x, y, 0).update(x, y, 1)
    assert learner.predict(x, 0).probs.is_cuda
    learner.save(tmp_path / "run.pt")
    assert (cl.Learner.load(tmp_path / "run.pt", model).predict(x, 0).mode == y).float().mean() > 0.9


def test_targets_far_from_unit_scale_are_learned_from_plain_tensors():
    x = torch.randn(300, 1)
    learner = cl.Learner(cl.BayesianNet(cl.MLP([1, 16, 1]), "gaussian"), cl.VCL(cl.MeanField()))
    prediction = learner.update(x, 200 + 50 * x[:, 0] + 2 * torch.randn(300)).predict(torch.tensor([[-1.0], [1.0]]))
    assert prediction.mean.tolist() == approx([150, 250], abs=4)


def test_counts_have_intervals_and_spare_outputs_no_label():
    counts = cl.Learner(cl.BayesianNet(nn.Linear(4, 1), "poisson"), cl.Finetune(epochs=200, lr=0.05))
    ends = counts.update(0 * X, torch.full((20,), 4.0)).predict(0 * X[:1]).interval(0.9)
    assert [end.item() for end in ends] == [1, 8]
    spare = cl.Learner(cl.BayesianNet(cl.MLP([4, 9])), cl.Finetune(epochs=1)).update(X, ["a", "b"] * 10)
    assert set(spare.predict(9 * torch.randn(50, 4)).labels) == {"a", "b"}
