"""Users' own Pyro models through `Learner`, with default settings, against known posteriors."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS
from pyro.infer.autoguide import AutoMultivariateNormal
from pyro.nn import PyroModule, PyroParam
from sklearn.datasets import load_breast_cancer
from support import approx, exact_regression, normal_mean, regression
from torch.distributions import constraints

import pyro_cl as cl


def learn(model, family, tasks, local=None, **settings):
    learner = cl.Learner(model, cl.VCL(family, **settings), local=local)
    for task in tasks:
        learner.update(*task)
    return learner


def moments(posterior, names):
    draws = posterior.sample([200_000])
    values = torch.cat([draws[name].reshape(200_000, -1) for name in names], 1).double()
    return values.mean(0), values.T.cov()


def assert_close(found, exact, mean=0.1, sd=0.1, correlation=0.05):
    sds, exact_sds = found[1].diagonal().sqrt(), exact[1].diagonal().sqrt()
    assert ((found[0] - exact[0]).abs() / exact_sds).max() < mean
    assert (sds / exact_sds - 1).abs().max() < sd
    assert (found[1] / sds.outer(sds) - exact[1] / exact_sds.outer(exact_sds)).abs().max() < correlation


def collinear(rows, scales=(1.0, 1.0, 1.0)):
    x = (torch.randn(rows, 1) + 0.05 * torch.randn(rows, 3)) * torch.tensor(scales)
    return x, x @ (torch.tensor([1.0, -2.0, 0.5]) / torch.tensor(scales)) + 3 + 0.5 * torch.randn(rows)


def batches(sizes, *tensors):
    return list(zip(*(tensor.split(sizes) for tensor in tensors), strict=True))


@pytest.mark.parametrize(
    ("family", "scales"),
    [
        (cl.FullCovariance(), (1, 1, 1)),
        (cl.FullCovariance(), (100.0, 1.0, 20.0)),
        (cl.LowRankCovariance(3), (1, 1, 1)),
        (AutoMultivariateNormal, (1, 1, 1)),
    ],
)
def test_correlated_families_match_the_exact_posterior_of_a_collinear_regression(family, scales):
    x, y = collinear(400, scales)
    learner = learn(regression, family, batches([5, 120, 30, 200, 45], x, y))
    assert_close(moments(learner.posterior, ["w", "b"]), exact_regression(x, y))
    assert learner.history[0]["settings"]["kl_weight"] == 1


@pytest.mark.parametrize("centre", [5.0, 3000.0])
def test_a_conjugate_mean_is_found_even_far_from_its_prior(centre):
    y = centre + torch.randn(90)
    found = learn(normal_mean, cl.MeanField(), batches([30, 10, 50], y)).posterior["mean"]
    assert found.mean == approx(y.sum() / 90.25, abs=0.01)
    assert found.stddev == approx(90.25**-0.5, rel=0.02)


@pytest.mark.parametrize("kind", ["beta", "gamma"])
def test_conjugate_streams_with_constrained_sites(kind):
    prior, likelihood = (
        (dist.Beta(2.0, 2.0), dist.Bernoulli) if kind == "beta" else (dist.Gamma(2.0, 1.0), dist.Poisson)
    )

    def model(y):
        rate = pyro.sample("rate", prior)
        with pyro.plate("data", len(y)):
            pyro.sample("y", likelihood(rate), obs=y)

    y = likelihood(0.3 if kind == "beta" else 4.0).sample([150])
    exact = dist.Beta(2 + y.sum(), 152 - y.sum()) if kind == "beta" else dist.Gamma(2 + y.sum(), 151.0)
    found = learn(model, cl.MeanField(), batches([40, 20, 90], y)).posterior["rate"]
    assert abs(found.mean - exact.mean) < 0.1 * exact.stddev
    assert found.stddev == approx(exact.stddev, rel=0.05)


def test_sequential_logistic_regression_matches_nuts_on_all_the_data():
    x, y = (torch.tensor(array).float() for array in load_breast_cancer(return_X_y=True))
    order = torch.randperm(len(x))
    x, y = ((x - x.mean(0)) / x.std(0))[order][:, [1, 4, 8]], y[order]

    def model(x, y):
        w = pyro.sample("w", dist.Normal(torch.zeros(4), 2.0).to_event(1))
        pyro.sample("y", dist.Bernoulli(logits=x @ w[1:] + w[0]).to_event(1), obs=y)

    mcmc = MCMC(NUTS(model), 1200, 150, disable_progbar=True)
    mcmc.run(x, y)
    draws = mcmc.get_samples()["w"].double()
    learner = learn(model, cl.FullCovariance(), batches([200, 100, 269], x, y))
    assert_close(moments(learner.posterior, ["w"]), (draws.mean(0), draws.T.cov()), mean=0.2, correlation=0.1)


def test_the_mixture_of_figure_1_is_recovered():
    def model():
        gates, parts = (dist.Categorical(torch.tensor([0.2, 0.6, 0.2])), dist.Normal(torch.tensor([-1.0, 0, 1]), 0.2))
        pyro.sample("z", dist.MixtureSameFamily(gates, parts))

    found = learn(model, cl.Mixture(2, estimator="exact", init={"z": [0.0, 1.0]}), [()], kl="sampled").posterior["z"]
    assert found.weights.tolist() == approx([0.7541, 0.2459], abs=0.01)
    assert found.locs.tolist() == approx([-0.0071, 1.0033], abs=0.01)
    assert found.scales.tolist() == approx([0.2134, 0.1970], abs=0.01)


@pytest.mark.parametrize("init", ["jitter", {"z": [-1.0, 1.0]}])
def test_two_modes_keep_their_weights_over_three_tasks(init):
    def model(y):
        z = pyro.sample("z", dist.Normal(0.3, 1.5))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(z**2, 1.0), obs=y)

    y, grid = 4 + torch.randn(30), torch.linspace(-3, 3, 6001)
    density = (dist.Normal(0.3, 1.5).log_prob(grid) + dist.Normal(grid[:, None] ** 2, 1.0).log_prob(y).sum(1)).softmax(
        0
    )
    learner = learn(model, cl.Mixture(2, estimator="exact", init=init), batches([10, 10, 10], y), kl="sampled")
    found = learner.posterior["z"]
    assert found.weights[found.locs.argmax()] == approx(density[grid > 0].sum(), abs=0.01)
    assert found.locs.abs().tolist() == approx([(density @ grid.abs()).item()] * 2, abs=0.01)


def schools(y):
    population = pyro.sample("population", dist.Normal(0.0, 5.0))
    with pyro.plate("schools", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("effect", dist.Normal(population, 1.0)), 1.0), obs=y)


def test_local_sites_are_new_in_each_task_and_global_ones_are_carried():
    y = 3 + 2**0.5 * torch.randn(12)
    new = learn(schools, cl.FullCovariance(), batches([5, 7], y), local=["effect"]).posterior["population"]
    assert new.mean == approx(y.sum() / 2 / 6.04, abs=0.02)
    assert new.stddev == approx(6.04**-0.5, rel=0.02)
    same = learn(schools, cl.FullCovariance(), batches([6, 6], y), local=[]).posterior["population"]
    assert same.mean == approx(y.sum() / 3 / 4.04, abs=0.02)
    assert same.stddev == approx(4.04**-0.5, rel=0.02)
    with pytest.raises(ValueError, match=r"local=\['effect'\].*local=\[\]"):
        learn(schools, cl.MeanField(), [(y,)])


def test_a_site_may_first_appear_later_and_a_skipped_one_follows_its_correlations():
    def model(y, term):
        total = pyro.sample("shared", dist.Normal(0.0, 1.0)) + (pyro.sample(term, dist.Normal(0.0, 1.0)) if term else 0)
        pyro.sample("y", dist.Normal(total, 0.5), obs=y)

    tasks = [(torch.tensor(2.0), "a"), (torch.tensor(-1.0), "b"), (torch.tensor(0.5), "")]
    design = torch.tensor([[1.0, 1, 0], [1, 0, 1], [1, 0, 0]]).double()
    covariance = torch.linalg.inv(torch.eye(3) + design.T @ design / 0.25)
    mean = covariance @ design.T @ torch.tensor([2.0, -1.0, 0.5]).double() / 0.25
    assert_close(moments(learn(model, cl.FullCovariance(), tasks).posterior, ["shared", "a", "b"]), (mean, covariance))


def test_the_family_can_change_between_tasks():
    x, y = collinear(60)
    prior = learn(regression, cl.FullCovariance(), [(x[:30], y[:30])]).posterior
    found = learn(cl.with_prior(regression, prior), cl.MeanField(), [(x[30:], y[30:])]).posterior
    mean, covariance = exact_regression(x, y)
    assert torch.allclose(found["w"].mean.double(), mean[:3], atol=0.05)
    assert torch.allclose(found["w"].variance.double(), 1 / covariance.inverse().diagonal()[:3], rtol=0.2)


class Noisy(PyroModule):
    def __init__(self):
        super().__init__()
        self.noise = PyroParam(torch.tensor(1.0), constraints.positive)

    def forward(self, rows, y=None):
        mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
        with pyro.plate("data", rows):
            pyro.sample("y", dist.Normal(mean, self.noise), obs=y)


def with_param(rows, y=None):
    mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
    with pyro.plate("data", rows):
        pyro.sample("y", dist.Normal(mean, pyro.param("noise", torch.tensor(1.0), constraints.positive)), obs=y)


@pytest.mark.parametrize(("make", "local_params"), [(lambda: with_param, False), (Noisy, False), (Noisy, True)])
def test_point_parameters_live_in_the_learners_state(make, local_params, tmp_path):
    with pyro.settings.context(module_local_params=local_params):
        model, y = make(), 2 + 3 * torch.randn(400)
        learn(model, cl.MeanField(), [(400, y)]).save(tmp_path / "run.pt")
        assert not pyro.get_param_store().keys()
        assert cl.Learner.load(tmp_path / "run.pt", model).predict(1).stddev == approx(y.std(), rel=0.01)
        assert getattr(model, "noise", 1.0) == 1.0


def test_the_prediction_is_the_exact_posterior_predictive():
    x, y = collinear(10)
    prediction = learn(regression, cl.FullCovariance(), [(x, y)]).predict(x=3 * x[:4].flip(1))
    (mean, covariance), design = (exact_regression(x, y), torch.cat([3 * x[:4].flip(1), torch.ones(4, 1)], 1).double())
    exact = dist.Normal(design @ mean, ((design @ covariance * design).sum(1) + 0.25).sqrt())
    assert torch.allclose(prediction.mean.double(), exact.mean, atol=0.02)
    assert torch.allclose(prediction.stddev.double(), exact.stddev, rtol=0.02)
    assert torch.allclose(prediction.interval(0.9)[1].double(), exact.icdf(torch.tensor(0.95)), atol=0.1)


def subsampled(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 2.0))
    with pyro.plate("data", len(y), subsample_size=25) as rows:
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y[rows])


@pytest.mark.parametrize(("model", "settings"), [(subsampled, {}), (normal_mean, {"batch_size": 30})])
def test_minibatches_give_the_full_data_posterior(model, settings):
    y = 2 + torch.randn(100)
    found = learn(model, cl.MeanField(), [(y,)], **settings).posterior["mean"]
    assert found.mean == approx(y.sum() / 100.25, abs=0.03)
    assert found.stddev == approx(0.1, rel=0.1)


def test_diagnostics_show_what_mean_field_loses():
    tasks = batches([20, 20], *collinear(40))
    exact, diagonal = (cl.VCL(family) for family in (cl.FullCovariance(), cl.MeanField()))
    assert cl.diagnostics.sequential_gap(regression, exact, tasks)["mean_gap"].max() < 0.05
    assert cl.diagnostics.sequential_gap(regression, diagonal, tasks).loc["w", "mean_gap"] > 1
    assert cl.diagnostics.order_sensitivity(regression, exact, tasks)["mean_range"].max() < 0.05
    assert cl.diagnostics.order_sensitivity(regression, diagonal, tasks).loc["w", "mean_range"] > 1


@pytest.mark.parametrize(("distance", "gap"), [(2.0, 0.6931), (0.0, 0.0)])
def test_diagnostics_of_a_mixture(distance, gap):
    y = torch.zeros(3)
    guide = cl.Guide(normal_mean, cl.Mixture(2, init={"mean": [-distance, distance]}), args=(y,))
    assert cl.diagnostics.bound_gap(normal_mean, guide, (y,)).loc["mean", "gap"] == approx(gap, abs=0.07)
    row = cl.diagnostics.collapse(guide.posterior()).loc["mean"]
    assert (row.effective_components, row.weights_collapsed) == (approx(2), False)
    assert row.components_collapsed == (distance == 0)
    guide.blocks[0].logits.data.fill_(9)
    assert cl.diagnostics.collapse(guide.posterior()).loc["mean", "weights_collapsed"]


def heights(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 1000.0))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(mean, 10.0), obs=y)


@pytest.mark.parametrize(
    "method",
    [cl.VCL(), cl.VCL(cl.MeanField(), batch_size=50), cl.VCL(cl.Mixture(3))],
    ids=["plain", "batches", "relaxed"],
)
def test_every_default_path_reaches_data_far_from_unit_scale(method):
    y = 170 + 10 * torch.randn(100)
    found = cl.Learner(heights, method).update(y.double().numpy()).posterior["mean"]
    assert found.mean == approx(y.mean(), abs=0.3)
    assert found.stddev == approx(1.0, rel=0.4 if isinstance(method.family, cl.Mixture) else 0.1)


def summed(y):
    pyro.factor("fit", dist.Normal(pyro.sample("mean", dist.Normal(0.0, 1.0)), 1.0).log_prob(y).sum())


def bounded(high, y):
    pyro.sample("y", dist.Normal(pyro.sample("a", dist.Uniform(0.0, high)), 1.0), obs=y)


ROWS = torch.linspace(0, 1, 30)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: learn(regression, None, [(ROWS[:, None], ROWS[:, None])]), "would score every pair"),
        (lambda: learn(summed, None, [(ROWS,)], batch_size=10), "'fit' depends on the rows"),
        (lambda: learn(schools, None, [(ROWS,)], ["effect"], batch_size=10), "Leave batch_size unset"),
        (lambda: learn(bounded, None, [(10.0, ROWS[1]), (100.0, ROWS[1])]), "'a' now has the support"),
        (lambda: learn(subsampled, None, [(ROWS,)], epochs=1, lr=0.1).predict(ROWS), "subsampled plate"),
        (lambda: learn(normal_mean, None, [(ROWS,)], ["men"]), "'men' matches no latent site"),
    ],
)
def test_what_would_be_silently_wrong_is_refused(action, message):
    with pytest.raises(ValueError, match=message):
        action()
