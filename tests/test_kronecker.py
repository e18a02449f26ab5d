import pyro.distributions as dist
import pytest
import torch
from support import approx, blobs, normal_mean, small_net
from torch import nn
from torch.distributions import kl_divergence
from torch.nn import functional

import pyro_cl as cl
from pyro_cl.distributions.kronecker import KroneckerNormal
from pyro_cl.distributions.marginal import marginal
from pyro_cl.effects.gradients import Gradients


def random_layer(rows=True, columns=True, bias=True):
    bases = [
        torch.linalg.qr(torch.randn(n, n).double()).Q if wanted else None for n, wanted in ((3, rows), (4, columns))
    ]
    return KroneckerNormal(torch.randn(3, 4).double(), 0.2 + torch.rand(3, 4).double(), *bases, bias)


def dense(q):
    rows, columns = (torch.eye(n).double() if b is None else b for n, b in ((3, q.rows), (4, q.columns)))
    basis = torch.kron(rows.contiguous(), columns.contiguous())
    basis = basis[[0, 1, 2, 4, 5, 6, 8, 9, 10, 3, 7, 11]] if q.bias else basis
    return dist.MultivariateNormal(basis @ q.rotated.loc.flatten(), basis * q.rotated.variance.flatten() @ basis.T)


@pytest.mark.parametrize("shape", [(True, True, True), (False, True, True), (True, False, True), (True, True, False)])
def test_it_matches_a_dense_multivariate_normal(shape):
    q, p = random_layer(*shape), random_layer(bias=shape[2])
    draws = q.rsample([50_000])
    assert torch.allclose(q.log_prob(draws[:9]), dense(q).log_prob(draws[:9]))
    assert torch.allclose(draws.T.cov(), dense(q).covariance_matrix, atol=0.04)
    for moment in ("mean", "variance"):
        assert torch.allclose(getattr(q, moment), getattr(dense(q), moment))
    same_basis = KroneckerNormal(p.rotated.loc, p.rotated.scale, q.rows, q.columns, q.bias)
    for first, second in ((q, p), (p, q), (q, same_basis)):
        assert kl_divergence(first, second) == approx(kl_divergence(dense(first), dense(second)))
    for index in (torch.arange(9), torch.arange(9, 12)) if q.bias else ():
        values = draws[:9, index]
        assert torch.allclose(marginal(q, index).log_prob(values), marginal(dense(q), index).log_prob(values))


def test_consolidation_gives_a_linear_regression_its_exact_covariance():
    x = torch.randn(20_000, 3) @ torch.randn(3, 3) + 1
    model = cl.BayesianNet(nn.Linear(3, 1), cl.likelihoods.Gaussian(2.0), prior_scale=1.0)
    guide = cl.Guide(model, cl.Kronecker(), args=(x, x[:, 0]))
    with pytest.raises(ValueError, match="consolidate"):
        guide.posterior()
    before = guide.joint().means()["weight"].detach().clone()
    guide.consolidate(x, x[:, 0])
    guide.consolidate(x, x[:, 0])  # a second call must not count the data twice
    design, posterior = functional.pad(x, (0, 1), value=1.0), guide.posterior()
    exact = torch.linalg.inv(torch.eye(4) + design.T @ design / 4)
    draws = posterior.sample([100_000])
    found = torch.cat([draws["weight"][:, 0], draws["bias"]], 1).T.cov()
    assert (found - exact).norm() < 0.06 * exact.norm()
    assert torch.allclose(posterior["weight"].mean, before, atol=1e-5)


def test_natural_variances_of_a_diagonal_guide_are_prior_plus_curvature():
    x = torch.randn(5000, 3) * torch.tensor([1.0, 3.0, 0.0])
    model = cl.BayesianNet(nn.Linear(3, 1), cl.likelihoods.Gaussian(2.0), prior_scale=0.5)
    method = cl.VCL(cl.MeanField(), epochs=1, variances="natural", kl_weight=0.5, curvature_weight=3.0)
    found = cl.Learner(model, method).update(x, x[:, 0]).update(x, x[:, 0]).posterior["weight"].variance[0]
    assert torch.allclose(1 / found, 4 + 2 * 6 * x.square().sum(0) / 4, rtol=0.1)


def test_dead_units_constant_pixels_and_too_few_rows_give_no_nan():
    x, y = blobs(6)
    x = torch.cat([x, x, torch.zeros(6, 10), torch.ones(6, 2)], 1)
    net = cl.MLP([20, 8, 8, 2])
    net.body[0].bias.data[:4] = net.body[2].bias.data[:] = -100
    learner = cl.Learner(cl.BayesianNet(net, pretrained=True), cl.VCL(cl.Kronecker(), epochs=3))
    posterior = learner.update(x, y).update(0 * x, y).posterior
    assert posterior.log_prob(posterior.sample()).isfinite()
    assert learner.predict(x).probs.isfinite().all()


def test_a_side_that_is_too_wide_stays_diagonal():
    learner = cl.Learner(small_net(), cl.VCL(cl.Kronecker(widest=5), epochs=2)).update(*blobs())
    first, second = (factor.distribution for factor in learner.posterior.joint.factors)
    assert (first.rows, first.columns.shape, second.rows.shape, second.columns) == (None, (5, 5), (2, 2), None)


def test_it_forgets_less_than_a_diagonal_guide():
    stream = cl.streams.permuted(cl.datasets.load("digits"), tasks=4)
    model = cl.BayesianNet(cl.MLP([64, 40, 10]))
    diagonal, rotated = (
        cl.run(model, cl.VCL(family), stream, draws=10).acc for family in (cl.MeanField(), cl.Kronecker())
    )
    assert rotated > max(0.9, diagonal + 0.02)


def ensemble(components, **options):
    return cl.Mixture(components, base=cl.Kronecker(), **options)


def test_tempered_weights_keep_components_alive_and_the_elbos_own_do_not():
    x, y = blobs(300)

    def largest(weights):
        method = cl.VCL(ensemble(3, weights=weights), epochs=100, lr=0.1, kl_weight=1.0, batch_size=None)
        return cl.Learner(small_net(), method).update(x, y).posterior["body.0.weight"].weights.max()

    assert largest("tempered") < 0.4
    assert largest("elbo") > 0.7


def test_laplace_starts_have_the_curvature_of_their_mode():
    y = 3 + torch.randn(24)
    start = cl.Guide(normal_mean, cl.Mixture(2, init="laplace"), args=(y,)).posterior()["mean"]
    assert start.locs.tolist() == approx([y.sum().item() / 24.25] * 2, abs=0.01)
    assert start.scales.tolist() == approx([24.25**-0.5] * 2, rel=1e-3)
    x = torch.randn(2000, 2)
    model = cl.BayesianNet(nn.Linear(2, 1), cl.likelihoods.Gaussian(1.0), prior_scale=1.0)
    start = cl.Guide(model, cl.Mixture(2, init="laplace"), args=(x, 0 * x[:, 0])).posterior()["weight"]
    assert torch.allclose(start.scales, (1 + x.square().sum(0)).rsqrt(), rtol=0.1)


def test_a_component_is_added_where_it_helps_and_the_learner_goes_on(tmp_path):
    stream = cl.streams.permuted(cl.datasets.load("digits"), tasks=2)
    model = cl.BayesianNet(cl.MLP([64, 10, 10]))  # so narrow that separate fits make different mistakes
    method = cl.VCL(ensemble(1), most_components=2, epochs=15, lr=0.02)
    learners = (cl.Learner(model, method, seed).update(stream[0]) for seed in range(8))
    learner = next(learner for learner in learners if len(learner.posterior["body.0.weight"].weights) == 2)
    learner.save(tmp_path / "run.pt")
    assert len(cl.Learner.load(tmp_path / "run.pt", model).update(stream[1]).posterior["body.0.weight"].weights) == 2


def test_a_component_whose_weight_dies_is_dropped():
    x, y = blobs(400)
    model = cl.BayesianNet(nn.Linear(4, 2, bias=False))
    right = 3 * torch.eye(2, 4)
    family = ensemble(2, init={"weight": torch.stack([right, -right])})
    posterior = cl.Learner(model, cl.VCL(family, most_components=2, epochs=1)).update(x, y).posterior["weight"]
    assert posterior.weights.tolist() == [1.0]
    assert torch.allclose(posterior.mean, right, atol=0.1)


def test_a_guide_is_refused_under_a_prior_that_it_would_not_consolidate_onto():
    model, (x, y) = small_net(), blobs()
    guide = cl.Guide(model, cl.Kronecker(), args=(x, y))
    guide.consolidate(x, y)
    with pytest.raises(ValueError, match="belongs to one prior"):
        cl.BoundELBO().loss(cl.with_prior(model, guide.posterior()), guide, x, y)


# The share of a constant scale's error that may remain. Three ReLUs cannot span the whole hundredfold range.
@pytest.mark.parametrize(("scale", "share"), [(cl.LowRankScale(2), 0.1), (cl.NeuralScale(3), 0.4)])
def test_a_factorised_scale_is_fitted_to_the_natural_variances(scale, share):
    x = torch.randn(4000, 30) * torch.logspace(-1, 1, 30)
    model = cl.BayesianNet(nn.Linear(30, 20), cl.likelihoods.Gaussian(1.0), prior_scale=1.0)
    method = cl.VCL(cl.MeanField(scale), epochs=1, kl_weight=1.0, curvature_weight=1.0)
    found = cl.Learner(model, method).update(x, torch.zeros(4000, 20)).posterior["weight"].stddev
    exact = -(1 + x.square().sum(0)).log() / 2
    assert (found.log() - exact).abs().mean() < share * (exact - exact.mean()).abs().mean()


@pytest.mark.parametrize("places", [1, 4, 6])
def test_gradients_that_are_sums_over_places_give_the_moments_of_the_whole_matrices(places):
    outputs, inputs = torch.randn(7, places, 3).double(), torch.randn(7, places, 5).double()
    whole = torch.einsum("npo,npi->noi", outputs, inputs)
    rows, columns = (torch.linalg.qr(torch.randn(size, size).double()).Q for size in (3, 5))
    found = Gradients(None, outputs, inputs)
    assert torch.allclose(found.squares(None, None), whole.square().sum(0))
    assert torch.allclose(found.squares(rows, columns), (rows.T @ whole @ columns).square().sum(0))
    assert torch.allclose(found.moment(0), (whole @ whole.mT).sum(0))
    assert torch.allclose(found.moment(1), (whole.mT @ whole).sum(0))
