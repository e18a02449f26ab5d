import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from support import approx, blobs, mean_and_error, normal_mean, perturb, small_net
from torch import nn
from torch.distributions import biject_to, kl_divergence

import pyro_cl as cl

Y = torch.tensor([0.5, 1.5, 2.5, -0.3, 1.0])


def terms(model, guide, *args, **options):
    elbo = cl.BoundELBO(**options)
    elbo.loss(model, guide, *args)
    return elbo.terms


def test_both_terms_match_their_closed_forms():
    guide = perturb(cl.Guide(normal_mean, cl.MeanField(), args=(Y,)))
    q = guide.posterior()["mean"]
    found = terms(normal_mean, guide, Y, particles=20_000, kl_weight=0.25)
    expected = (dist.Normal(q.mean, 1.0).log_prob(Y) - q.variance / 2).sum()
    assert found.log_likelihood == approx(expected, abs=0.03)
    assert found.kl == approx(kl_divergence(q, dist.Normal(0.0, 2.0)), rel=1e-5)
    assert found.loss == approx(0.25 * found.kl - found.log_likelihood)
    assert found.sampled == ()


@pytest.mark.parametrize("gate", ["weight", "site", "network"])
def test_the_kl_is_theorem_1_for_each_gate(gate):
    model, (x, y) = cl.BayesianNet(cl.MLP([4, 1500, 2]), prior_scale=0.7), blobs()
    first = perturb(cl.Guide(model, cl.Mixture(3, gate=gate), args=(x, y)))
    prior = first.posterior()
    next_model = cl.with_prior(model, prior)
    second = perturb(cl.Guide(next_model, cl.Mixture(3, gate=gate), args=(x, y)), 0.01)

    def by_hand(posterior, prior):
        total = 0.0
        for i, (name, q) in enumerate(posterior.items()):
            p = dist.Normal(prior[name].locs, prior[name].scales) if prior else dist.Normal(0.0, 0.7)
            parts = kl_divergence(dist.Normal(q.locs.double(), q.scales.double()), p)
            parts = parts if gate == "weight" else parts.flatten(1).sum(1)
            gates = q.log_weights - (prior[name].log_weights if prior else -math.log(3))
            total += (q.weights * (parts + gates * (gate != "network" or i == 0))).sum()
        return total

    assert terms(model, first, x, y).kl == approx(by_hand(prior, None), rel=1e-4)
    assert terms(next_model, second, x, y).kl == approx(by_hand(second.posterior(), prior), rel=1e-3)


def test_one_component_equals_mean_field():
    model, (x, y) = small_net(), blobs()
    guides = [cl.Guide(model, family, args=(x, y), init_scale=0.3) for family in (cl.MeanField(), cl.Mixture(1))]
    plain, single = (terms(model, guide, x, y, particles=40_000) for guide in guides)
    assert single.kl == approx(plain.kl, rel=1e-6)
    assert single.log_likelihood == approx(plain.log_likelihood, rel=0.01)


def losses_and_gradients(model, guide, elbo, args, rounds):
    rows = []
    for _ in range(rounds):
        guide.zero_grad()
        loss = elbo.loss_and_grads(model, guide, *args)
        rows.append(torch.cat([torch.tensor([loss]), *(p.grad.flatten() for p in guide.parameters())]))
    return mean_and_error(rows)


def small_mlp():
    return cl.MLP([4, 3, 2])


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.shared = nn.Linear(4, 2), nn.Linear(4, 4)

    def forward(self, x):
        return self.last(self.shared(x) - self.shared(x.flip(1) * 0.1 + x))


@pytest.mark.parametrize(
    ("family", "net"),
    [
        (cl.MeanField(), small_mlp),
        (cl.MeanField(), Twice),
        (cl.Mixture(2, gate="weight"), small_mlp),
        (cl.Mixture(2, gate="site"), small_mlp),
        (cl.Mixture(2, gate="network", estimator="straight-through"), small_mlp),
        (cl.Kronecker(), small_mlp),
    ],
)
def test_the_fast_and_plain_paths_agree_in_mean_loss_and_gradient(family, net):
    model, args = cl.BayesianNet(net()), blobs(12)
    guide = perturb(cl.Guide(model, family, args=args, init_scale=0.3))
    guide.consolidate(*args)
    fast, fast_error = losses_and_gradients(model, guide, cl.BoundELBO(3), args, 150)
    plain, plain_error = losses_and_gradients(model, guide, cl.BoundELBO(1, fast=False), args, 300)
    assert ((fast - plain).abs() <= 4.5 * fast_error.hypot(plain_error) + 1e-4).all()


def test_a_wide_layer_in_products_agrees_with_the_plain_path():
    model, args = cl.BayesianNet(cl.MLP([128, 128, 2])), blobs(256, 128)
    guide = cl.Guide(model, cl.MeanField(), args=args, init_scale=1e-4)
    fast, plain = (losses_and_gradients(model, guide, cl.BoundELBO(2, 0.0, fast=f), args, 2)[0] for f in (True, False))
    assert fast[0] == approx(plain[0], rel=2e-3)
    assert (fast - plain)[1:].norm() < 0.05 * plain[1:].norm()


def test_the_plain_path_agrees_with_stock_pyro():
    model, args = small_net(), blobs(12)
    guide = perturb(cl.Guide(model, cl.MeanField(), args=args, init_scale=0.3))
    ours, error = mean_and_error([cl.BoundELBO(fast=False).loss(model, guide, *args) for _ in range(200)])
    stock, stock_error = mean_and_error([Trace_ELBO().loss(model, guide, *args) for _ in range(200)])
    assert abs(ours - stock) < 4 * error.hypot(stock_error)


def test_minibatch_losses_average_to_the_full_loss_with_a_short_last_batch():
    model, (x, y) = small_net(), blobs(50)
    guide, elbo = cl.Guide(model, cl.MeanField(), args=(x, y), init_scale=1e-6), cl.BoundELBO()
    parts = [len(b) / 50 * elbo.loss(model, guide, x[b], y[b], size=50) for b in torch.arange(50).split(16)]
    assert sum(parts) == approx(elbo.loss(model, guide, x, y), rel=1e-5)


def test_no_latent_is_scored_where_the_kl_is_closed():
    class Unscored(dist.Normal):
        def log_prob(self, value):
            raise AssertionError

    def model():
        pyro.sample("z", Unscored(0.0, 1.0))

    assert terms(model, cl.Guide(model, cl.Mixture(2))).kl > 0


@pytest.mark.parametrize(
    ("prior", "is_closed"),
    [
        (dist.LogNormal(0.3, 0.8), True),
        (dist.Gamma(3.0, 2.0), True),
        (dist.Exponential(0.7), True),
        (dist.HalfNormal(1.5), True),
        (dist.InverseGamma(3.0, 2.0), True),
        (dist.Laplace(0.5, 2.0), True),
        (dist.Beta(2.0, 5.0), False),
        (dist.StudentT(4.0, 1.0, 2.0), False),
        (dist.Uniform(-1.0, 3.0), False),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_non_gaussian_prior_gives_the_quadrature_kl_and_says_if_it_was_sampled(prior, is_closed):
    def model():
        pyro.sample("z", prior)

    guide = perturb(cl.Guide(model, cl.MeanField(), init_scale=0.4))
    q, transform = guide.posterior().joint.factors[0].distribution, biject_to(prior.support)
    free = q.mean + q.stddev * torch.linspace(-7, 7, 4001)
    log_p = prior.log_prob(transform(free)) + transform.log_abs_det_jacobian(free, transform(free))
    found = terms(model, guide, particles=50_000)
    expected = torch.trapezoid(q.log_prob(free).exp() * (q.log_prob(free) - log_p), free)
    assert found.kl == approx(expected, abs=1e-4 if is_closed else 0.02)
    assert found.sampled == (() if is_closed else ("z",))


@pytest.mark.parametrize("gate", ["weight", "site", "network"])
def test_a_sampled_kl_uses_true_draws_under_a_relaxed_gate(gate):
    def model():
        pyro.sample("z", dist.Normal(torch.zeros(1), 3.0).to_event(1))

    guide = cl.Guide(model, cl.Mixture(2, gate=gate, init={"z": [[-2.0], [2.0]]}))
    expected = kl_divergence(dist.Normal(2.0, 0.1), dist.Normal(0.0, 3.0)) - math.log(2)
    assert terms(model, guide, particles=5000, kl="sampled").kl == approx(expected, abs=0.03)


@pytest.mark.parametrize("family", [cl.MeanField(), cl.FullCovariance()])
def test_a_prior_that_depends_on_a_latent_gives_the_exact_kl(family):
    def model():
        pyro.sample("child", dist.Normal(pyro.sample("parent", dist.Normal(0.0, 1.0)), 0.5))

    guide = perturb(cl.Guide(model, family, init_scale=0.6), 0.5)
    draws = guide.posterior().sample([400_000])
    values = torch.stack([draws["parent"], draws["child"]])
    q = dist.MultivariateNormal(values.mean(1), values.cov())
    p = dist.MultivariateNormal(torch.zeros(2), torch.tensor([[1.0, 1.0], [1.0, 1.25]]))
    found = terms(model, guide, particles=100_000)
    assert found.kl == approx(kl_divergence(q, p), rel=0.02)
    assert "child" in found.sampled


def test_the_models_scale_and_mask_apply_to_a_closed_kl():
    mask = torch.tensor([True, False, True])

    def model():
        with poutine.scale(scale=0.5), pyro.plate("three", 3), poutine.mask(mask=mask):
            pyro.sample("z", dist.Normal(0.0, 1.0))

    guide = perturb(cl.Guide(model, cl.MeanField()))
    each = kl_divergence(guide.posterior()["z"], dist.Normal(0.0, 1.0))
    assert terms(model, guide).kl == approx(0.5 * each[mask].sum(), rel=1e-5)
    with pytest.raises(ValueError, match="masks z unevenly"):
        terms(model, cl.Guide(model, cl.FullCovariance()))


@pytest.mark.parametrize("family", [cl.MeanField(), cl.LowRankCovariance(1)])
def test_a_subsampled_model_has_the_full_models_loss_on_average(family):
    def model(size):
        centre = pyro.sample("centre", dist.Normal(0.0, 1.0))
        with pyro.plate("data", 5, subsample_size=size) as rows:
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(centre, 1.0)), 1.0), obs=Y[rows])

    guide = perturb(cl.Guide(model, family, args=(2,), init_scale=0.5))
    assert guide.posterior()["z"].mean.shape == (5,)
    part, full = (terms(model, guide, size, particles=40_000).loss for size in (2, 5))
    assert part == approx(full, rel=0.01)


def test_an_explicit_subsample_is_the_models_own():
    def model(rows):
        with pyro.plate("data", 5, subsample=rows):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=Y[rows])

    guide, rows = cl.Guide(model, cl.MeanField(), args=(torch.tensor([0, 1]),)), torch.tensor([4, 2])
    for elbo in (cl.BoundELBO(), Trace_ELBO()):
        guide.zero_grad()
        elbo.loss_and_grads(model, guide, rows)
        assert (guide.blocks[0].loc.grad != 0).tolist() == [False, False, True, False, True]


def test_a_model_that_vmap_refuses_falls_back_to_a_loop():
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 2.0))
        pyro.sample("y", dist.Normal(mean if mean.item() < 100 else 0.0, 1.0).expand([5]).to_event(1), obs=y)

    guide = cl.Guide(model, cl.MeanField(), args=(Y,), init_scale=1e-4)
    assert terms(model, guide, Y, particles=4).loss == approx(terms(normal_mean, guide, Y).loss, rel=1e-3)


def test_stock_svi_finds_a_conjugate_posterior():
    guide = cl.Guide(normal_mean, cl.MeanField(), args=(Y,))
    svi = SVI(normal_mean, guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.99}), cl.BoundELBO(32))
    for _ in range(300):
        svi.step(Y)
    assert guide.posterior()["mean"].mean == approx(Y.sum() / 5.25, abs=0.04)
    assert guide.posterior()["mean"].stddev == approx(5.25**-0.5, rel=0.07)


def test_a_handwritten_guide_is_sampled_only_when_asked():
    def gaussian(y):
        pyro.sample("mean", dist.Normal(1.0, 0.5))

    assert terms(normal_mean, gaussian, Y).kl == approx(kl_divergence(dist.Normal(1.0, 0.5), dist.Normal(0, 2.0)))
    auto = AutoNormal(normal_mean)
    with pytest.raises(ValueError, match="kl='sampled'"):
        terms(normal_mean, auto, Y)
    ours = terms(normal_mean, auto, Y, particles=300, kl="sampled").loss
    assert ours == approx(Trace_ELBO(300).loss(normal_mean, auto, Y), abs=0.3)


def test_a_loss_that_is_not_finite_names_its_site():
    guide = cl.Guide(normal_mean, cl.MeanField(), args=(Y,))
    with pytest.raises(FloatingPointError, match="likelihood of site 'y'"):
        terms(normal_mean, guide, Y * 1e30)
    guide.blocks[0].scale.log_scale.data.fill_(80)
    with pytest.raises(FloatingPointError, match="KL of site 'mean'"):
        terms(normal_mean, guide, Y)
