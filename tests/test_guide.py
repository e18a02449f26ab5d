import copy
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.infer.inspect import get_model_relations
from support import approx, blobs, constrained, normal_mean, perturb, regression, small_net

import pyro_cl as cl

X, Y = torch.linspace(-1, 1, 12).view(6, 2), torch.linspace(0, 2, 6)
FAMILIES = [cl.MeanField(), cl.FullCovariance(), cl.LowRankCovariance(2), cl.Mixture(2, estimator="exact")]


def step(model, guide, *args, elbo=None, steps=3):
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.1}), elbo or cl.BoundELBO())
    return [svi.step(*args) for _ in range(steps)]


def values(guide):
    return torch.cat([parameter.detach().flatten() for parameter in guide.parameters()])


@pytest.mark.parametrize("local_params", [False, True])
def test_two_guides_and_a_copy_share_nothing(local_params):
    with pyro.settings.context(module_local_params=local_params):
        first, second = (cl.Guide(regression, cl.Mixture(2), args=(X, Y)) for _ in range(2))
        assert first.state_dict()
        step(regression, first, X, Y)
        copies = [copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
        before = values(first)
        for other in (second, *copies):
            start = values(other)
            step(regression, other, X, Y)
            assert not torch.equal(values(other), start)
        assert torch.equal(values(first), before)


def test_a_guide_keeps_none_of_its_data():
    x = torch.randn(50_000, 2)
    assert len(pickle.dumps(cl.Guide(regression, cl.MeanField(), args=(x, x[:, 0])))) < 50_000


@pytest.mark.parametrize("family", [*FAMILIES, AutoNormal])
def test_the_prior_is_bit_identical_after_the_next_task_trains(family):
    guide = cl.Guide(regression, family, args=(X, Y))
    step(regression, guide, X, Y)
    posterior = guide.posterior()
    before = posterior["w"].mean.clone(), posterior["w"].variance.clone()
    next_model = cl.with_prior(regression, posterior)
    step(next_model, guide, X, Y)
    step(next_model, cl.Guide(next_model, family, args=(X, Y)), X, Y)
    assert torch.equal(posterior["w"].mean, before[0])
    assert torch.equal(posterior["w"].variance, before[1])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_carried_prior_keeps_its_support_and_its_joint_density(family):
    y = torch.tensor([3.0, 4.0])
    posterior = perturb(cl.Guide(constrained, family, args=(y,), local=[], init_scale=0.4)).posterior()
    trace = poutine.trace(cl.with_prior(constrained, posterior)).get_trace(y)
    original = poutine.trace(constrained).get_trace(y)
    draws = {name: trace.nodes[name]["value"] for name in posterior}
    for name, value in draws.items():
        assert original.nodes[name]["fn"].support.check(value).all()
        assert posterior[name].support.check(posterior[name].sample([5])).all()
    assert trace.log_prob_sum(lambda name, _: name in draws) == approx(posterior.log_prob(draws), abs=1e-3)
    assert AutoNormal(cl.with_prior(constrained, posterior))(y)["positive"] > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_marginal_moments_and_quantiles_match_draws(family):
    posterior = perturb(cl.Guide(constrained, family, args=(torch.ones(2),), init_scale=0.4)).posterior()
    draws, quantiles = posterior.sample([100_000]), posterior.quantiles([0.1, 0.9])
    for name, marginal in posterior.items():
        assert torch.allclose(marginal.mean, draws[name].mean(0), atol=0.02, rtol=0.01)
        assert torch.allclose(marginal.stddev, draws[name].std(0), atol=0.01, rtol=0.03)
        assert torch.allclose(quantiles[name], draws[name].quantile(torch.tensor([0.1, 0.9]), 0), atol=0.03, rtol=0.02)
    summary = posterior.summary()
    assert summary.loc["interval[1]", "mean"] == approx(posterior["interval"].mean[1])
    assert len(summary) == 1 + 3 + 9 + 2


def test_a_positive_marginal_is_the_log_normal():
    guide = perturb(cl.Guide(constrained, cl.MeanField(), args=(torch.ones(2),)))
    module, found = guide.blocks[0], guide.posterior()["positive"]
    expected = dist.LogNormal(module.loc.detach(), module.scale().detach())
    assert found.mean == approx(expected.mean, rel=1e-5)
    assert found.variance == approx(expected.variance, rel=1e-3)
    assert found.log_prob(torch.tensor(0.9)) == approx(expected.log_prob(torch.tensor(0.9)), rel=1e-4)


@pytest.mark.parametrize("stock", [Trace_ELBO, TraceMeanField_ELBO])
@pytest.mark.parametrize("family", [*FAMILIES, cl.Mixture(2, gate="weight", estimator="exact")])
@pytest.mark.parametrize("is_carried", [False, True])
def test_stock_elbos_give_the_right_loss(stock, family, is_carried):
    def model(y):
        scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
        with pyro.plate("pair", 2), poutine.scale(scale=1.0):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, scale)), 1.0), obs=y)

    y = torch.tensor([1.0, -1.0])
    guide = perturb(cl.Guide(model, family, args=(y,), local=[], init_scale=0.5), 0.2)
    if is_carried:
        model = cl.with_prior(model, guide.posterior())
        guide = perturb(cl.Guide(model, family, args=(y,)), 0.2)
    found = stock(num_particles=40_000, vectorize_particles=True, max_plate_nesting=1).loss(model, guide, y)
    assert found == approx(cl.BoundELBO(20_000, kl="sampled").loss(model, guide, y), rel=0.02)


@pytest.mark.parametrize("stock", [Trace_ELBO, TraceMeanField_ELBO])
def test_stock_elbos_train_a_gaussian_and_refuse_to_train_a_mixture(stock):
    guide = cl.Guide(regression, cl.FullCovariance(), args=(X, Y))
    losses = step(regression, guide, X, Y, elbo=stock(), steps=40)
    assert losses[-1] < losses[0]
    with pytest.raises(ValueError, match="BoundELBO"):
        step(regression, cl.Guide(regression, cl.Mixture(2), args=(X, Y)), X, Y, elbo=stock())


def test_a_network_works_under_vectorised_particles():
    model, x = cl.BayesianNet(cl.MLP([2, 3, 1]), "gaussian"), X
    guide = cl.Guide(model, cl.MeanField(), args=(x, Y), init_scale=0.02)
    found = Trace_ELBO(num_particles=300, vectorize_particles=True).loss(model, guide, x, Y)
    assert found == approx(cl.BoundELBO(300).loss(model, guide, x, Y), rel=0.02)


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_draws_the_true_mixture_with_one_gate_for_all_sites(parallel):
    def model(y=None):
        a, b = pyro.sample("a", dist.Normal(0.0, 5.0)), pyro.sample("b", dist.Normal(0.0, 5.0))
        pyro.sample("y", dist.Normal(a + b, 0.1), obs=y)

    family = cl.Mixture(2, gate="network", init={"a": [-3.0, 3.0], "b": [-3.0, 3.0]})
    guide = cl.Guide(model, family, args=(torch.tensor(0.0),))
    draws = Predictive(model, guide=guide, num_samples=200, parallel=parallel)()["y"]
    assert ((draws.abs() - 6).abs() < 1).all()
    assert 0.3 < (draws > 0).float().mean() < 0.7


def test_a_networks_parallel_predictive_uses_each_draw():
    model, (x, y) = small_net(), blobs()
    guide = cl.Guide(model, cl.Mixture(2), args=(x, y), init_scale=0.5)
    found = Predictive(model, guide=guide, num_samples=3, parallel=True, return_sites=["_RETURN", *guide.sites])(x)
    weights = {name: found[name].reshape(3, *site.shape)[2] for name, site in guide.sites.items()}
    assert torch.allclose(found["_RETURN"][2], torch.func.functional_call(model.net, weights, (x,)), atol=1e-5)


def test_a_new_head_is_an_error_and_old_heads_are_carried():
    model, (x, y) = small_net(heads=2), blobs()
    guide = cl.Guide(model, cl.Mixture(2, gate="network"), args=(x, y), kwargs={"head": 0})
    with pytest.raises(ValueError, match=r"heads\.1\.weight"):
        cl.BoundELBO().loss(model, guide, x, y, head=1)
    with pytest.raises(ValueError, match=r"heads\.1\.weight"):
        Predictive(model, guide=guide, num_samples=2)(x, head=1)
    first = guide.posterior()
    next_model = cl.with_prior(model, first)
    second = perturb(cl.Guide(next_model, guide.family, args=(x, y), kwargs={"head": 1})).posterior()
    assert torch.equal(second["heads.0.weight"].locs, first["heads.0.weight"].locs)
    assert torch.equal(second["heads.0.weight"].weights, second["body.0.weight"].weights)


def test_the_guide_has_the_models_sites_and_no_others():
    guide = cl.Guide(regression, cl.Mixture(2, gate="network"), args=(X, Y))
    relations = get_model_relations(guide, (X, Y))
    assert set(relations["sample_sample"]) == {"w", "b"}
    assert set(get_model_relations(cl.with_prior(regression, guide.posterior()), (X, Y))["sample_sample"]) == {
        "w",
        "b",
        "y",
    }


def test_nuts_sees_a_carried_prior():
    posterior = cl.Learner(normal_mean, cl.VCL(cl.MeanField())).update(torch.full((20,), 5.0)).posterior
    mcmc = MCMC(NUTS(cl.with_prior(normal_mean, posterior)), 150, 50, disable_progbar=True)
    mcmc.run(torch.full((20,), 3.0))
    assert mcmc.get_samples()["mean"].mean() == approx(160 / 40.25, abs=0.08)


def test_priors_can_be_given_as_plain_distributions():
    trace = poutine.trace(cl.with_prior(regression, {"w": dist.Normal(7.0, 0.01)})).get_trace(X, Y)
    assert torch.allclose(trace.nodes["w"]["value"], torch.full((2,), 7.0), atol=0.1)


@pytest.mark.parametrize(
    ("scale", "count"),
    [(cl.FullScale(), 30 * 20), (cl.LowRankScale(3), 3 * 50), (cl.NeuralScale(3), 3 * (50 + 3 * 3 + 1) + 2 * 3 + 1)],
)
def test_a_scale_has_its_parameter_count_and_starts_where_it_is_told(scale, count):
    module = scale.build(torch.full((30, 5, 2, 2), 0.05))
    assert sum(p.numel() for p in module.parameters()) == count
    assert module().shape == (30, 5, 2, 2)
    assert module().log().mean().exp().item() == approx(0.05, rel=0.1)
    for shape in [(30,), (2, 3)]:  # a bias, and a matrix that factors would not shrink
        assert sum(p.numel() for p in scale.build(torch.ones(shape)).parameters()) == torch.Size(shape).numel()


def test_the_neural_scale_is_an_mlp_on_joined_rows():
    module = cl.NeuralScale(3).build(torch.full((30, 20), 0.05))
    pairs = torch.cat(torch.broadcast_tensors(module.rows[:, None], module.columns[None]), -1)
    log_variance = module.last(module.second(module.first(pairs).relu()).relu())[..., 0]
    assert torch.allclose(module(), (log_variance / 2).exp(), atol=1e-6)


@pytest.mark.parametrize("init", ["jitter", "fits"])
def test_components_start_apart_with_the_first_logit_fixed(init):
    model, (x, y) = small_net(), blobs()
    guide = cl.Guide(model, cl.Mixture(3, init=init), args=(x, y))
    assert torch.pdist(guide.posterior()["body.0.weight"].locs.flatten(1)).min() > (0.5 if init == "fits" else 0.01)
    step(model, guide, x, y)
    logits = guide.posterior()["body.0.weight"].logits
    assert (logits[0] == 0).all()
    assert (logits[1:] != 0).any()


def test_the_temperature_is_annealed_geometrically():
    guide = cl.Guide(normal_mean, cl.Mixture(2, temperature=(1.0, 0.01)), args=(Y,))
    guide.anneal(0.5)
    assert guide.posterior()["mean"].temperature == approx(0.1)
    learner = cl.Learner(small_net(), cl.VCL(cl.Mixture(2, temperature=(1.0, 0.01)), epochs=3)).update(*blobs())
    assert learner.posterior["body.0.bias"].temperature == approx(0.01)


def discrete():
    pyro.sample("coin", dist.Bernoulli(0.5))


def nested_support():
    pyro.sample("inner", dist.Uniform(0.0, pyro.sample("outer", dist.Gamma(2.0, 1.0))))


def other_model():
    pyro.sample("other", dist.Normal(0.0, 1.0))


def fitted(model=regression, args=(X, Y)):
    return cl.Guide(model, cl.MeanField(), args=args).posterior()


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: cl.Guide(discrete), "'coin' is a discrete latent"),
        (lambda: cl.Guide(nested_support), "support of site 'inner' depends"),
        (lambda: cl.Guide(regression, args=(X,)), "argument 'y' is None"),
        (lambda: cl.Guide(small_net(), args=(blobs()[0],)), "argument 'y' is None"),
        (lambda: cl.Guide(torch.nn.Linear(2, 1), args=(X,)), "cl.BayesianNet"),
        (lambda: cl.Guide(regression, args=(X, Y), local=["v"]), "'v' matches no latent site"),
        (lambda: cl.Guide(regression, cl.Mixture(2, init={"v": [0, 1]}), (X, Y)), "'v' matches no latent site"),
        (lambda: cl.Guide(regression, cl.Mixture(2, init={"w": [0, 1]}), (X, Y)), r"shape \(2, 2\)"),
        (lambda: cl.Guide(regression, "mixture", (X, Y)), "Expected a family"),
        (lambda: cl.Guide(small_net(), cl.Mixture(gate="weight", estimator="exact"), blobs()), "gate='network'"),
        (lambda: cl.with_prior(other_model, fitted())(), "none of the posterior's sites"),
        (lambda: cl.with_prior(regression, {"v": dist.Normal(0.0, 1.0)})(X, Y), "'v' matches no latent site"),
        (lambda: cl.with_prior(regression, fitted())(torch.ones(6, 3), Y), r"shape \(3,\) here"),
        (lambda: cl.with_prior(constrained, fitted(constrained, (Y[:2],))), r"local=\['interval'\]"),
        (lambda: cl.Mixture(temperature=0), "temperature"),
        (lambda: cl.Mixture(temperature=(1.0, -1.0)), "temperature"),
        (lambda: cl.Mixture(0), "components"),
        (lambda: cl.Mixture(base=cl.FullCovariance(), estimator="relaxed"), "estimator='exact'"),
        (lambda: cl.BoundELBO(kl="exact"), "bound, sampled"),
    ],
)
def test_mistakes_get_an_error_that_names_the_cause(action, message):
    with pytest.raises(ValueError, match=message):
        action()


def test_an_unknown_site_of_a_posterior_lists_the_known_ones():
    with pytest.raises(KeyError, match="w, b"):
        fitted()["v"]


def test_parallel_predictive_works_where_only_the_data_are_in_a_plate():
    def model(x, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(slope * x, 1.0), obs=y)

    guide = cl.Guide(model, cl.FullCovariance(), args=(Y, Y))
    assert Predictive(model, guide=guide, num_samples=5, parallel=True)(Y[:3])["y"].shape == (5, 3)
