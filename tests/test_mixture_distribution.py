import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import approx

import pyro_cl as cl
from pyro_cl.distributions.bound import matched_bound
from pyro_cl.distributions.diagonal import DiagonalNormal, blended, diagonal_kl, weighted_sum
from pyro_cl.distributions.noise import gumbel_noise, normal_noise
from pyro_cl.distributions.scale_mixture import ScaleMixture

GRID = torch.linspace(-40, 40, 160_001, dtype=torch.float64)


def mixture(logits, locs, scales, dtype=torch.float64, **options):
    logits, locs, scales = (torch.as_tensor(values, dtype=dtype) for values in (logits, locs, scales))
    return cl.MixtureDistribution(logits, [dist.Normal(*pair) for pair in zip(locs, scales, strict=True)], **options)


def stock(q):
    return dist.MixtureSameFamily(dist.Categorical(logits=q.logits), dist.Normal(q.locs, q.scales))


def quadrature_kl(q, p):
    log_q = q.log_prob(GRID)
    return torch.trapezoid(log_q.exp() * (log_q - p.log_prob(GRID)), GRID)


@st.composite
def mixtures(draw, count=None):
    count = count or draw(st.integers(1, 4))
    ranges = (-3, 3), (-4, 4), (0.1, 3)
    return mixture(*(draw(st.lists(st.floats(*ends), min_size=count, max_size=count)) for ends in ranges))


@given(mixtures(), mixtures())
def test_the_bound_is_at_least_the_true_kl(q, p):
    assert cl.kl_bound(q, p) >= quadrature_kl(stock(q), stock(p)) - 1e-6


@given(mixtures(3), mixtures(3))
def test_the_bound_is_never_looser_than_theorem_1(q, p):
    gates = torch.distributions.kl_divergence(dist.Categorical(logits=q.logits), dist.Categorical(logits=p.logits))
    parts = torch.stack(list(map(torch.distributions.kl_divergence, q.components, p.components)))
    assert matched_bound(q.log_weights, p.log_weights, parts) == approx(gates + q.weights @ parts)
    assert cl.kl_bound(q, p) <= gates + q.weights @ parts + 1e-9


@given(mixtures(3), st.permutations(range(3)))
def test_the_bound_against_itself_is_zero_under_any_labels(q, order):
    assert abs(cl.kl_bound(q, q)) < 1e-9
    assert abs(cl.kl_bound(q, mixture(q.logits[order], q.locs[order], q.scales[order]))) < 1e-5


def test_the_bound_is_tight_for_separate_modes_and_unequal_counts():
    q, p = mixture([0, 0.5], [-6, 6], [0.5, 0.4]), mixture([0, 0, 1], [6.2, 0, -6], [0.5, 0.5, 0.5])
    assert cl.kl_bound(q, p) == approx(quadrature_kl(stock(q), stock(p)), abs=1e-4)


def test_the_bound_survives_a_weight_that_underflows():
    q, p = (mixture(logits, [0, 50], [1, 1], torch.float32) for logits in ([0, 0], [0, -200]))
    assert cl.kl_bound(q, p) == approx(100 - 0.6931, abs=1e-3)


def test_the_gaussian_kl_is_not_negative_near_its_minimum():
    scale = torch.rand(100_000) + 0.01
    assert 0 <= cl.kl_bound(dist.Normal(0 * scale, scale * (1 + 1e-7)), dist.Normal(0 * scale, scale)) < 1e-3


@given(mixtures())
def test_density_moments_and_quantiles_are_those_of_the_true_mixture(q):
    values = torch.linspace(-5, 5, 7, dtype=torch.float64)
    assert torch.allclose(q.log_prob(values), stock(q).log_prob(values))
    assert torch.allclose(q.mean, stock(q).mean)
    assert torch.allclose(q.variance, stock(q).variance)
    assert stock(q).cdf(q.icdf(torch.tensor(0.3))) == approx(0.3, abs=1e-6)


def test_sample_is_true_and_rsample_is_relaxed():
    q = mixture([0, 1], [-3, 3], [0.2, 0.2], temperature=0.5)
    assert stats.kstest(q.sample([20_000]), lambda v: stock(q).cdf(torch.as_tensor(v)).numpy()).pvalue > 0.01
    assert (q([20_000]).abs() < 2).sum() == 0
    assert (q.rsample([20_000]).abs() < 2).double().mean() > 0.2


@pytest.mark.parametrize("temperature", [0.1, 1.0])
def test_the_collapsed_draw_has_the_distribution_of_algorithm_1(temperature):
    q = mixture([0, 0.7, -0.5], [-1, 0.5, 2], [0.3, 1, 0.6], temperature=temperature)
    gumbel = -torch.rand(30_000, 3).log().neg().log()
    gate = ((q.log_weights + gumbel) / temperature).softmax(-1)
    direct = (gate * (q.locs + q.scales * torch.randn(30_000, 3))).sum(-1)
    assert stats.ks_2samp(q.rsample([30_000]), direct).pvalue > 0.01


def test_a_cold_gate_in_many_dimensions_has_finite_draws_and_gradients():
    logits, locs = torch.zeros(3, 500, requires_grad=True), torch.randn(3, 500, requires_grad=True)
    q = cl.MixtureDistribution(logits, [dist.Normal(loc, 0.1) for loc in locs], temperature=0.01)
    draws = q.rsample([20])
    (draws.sum() + q.log_prob(draws).sum()).backward()
    assert all(tensor.isfinite().all() for tensor in (draws, logits.grad, locs.grad))


def test_the_scale_mixture_matches_torch_and_is_finite_in_the_tails():
    prior, values = ScaleMixture(torch.zeros(()), 0.25, 1.0, 0.0025), torch.tensor([0.0, 0.004, 0.1, 300.0])
    reference = stock(mixture(torch.tensor([0.25, 0.75]).log(), [0, 0], [1, 0.0025]))
    assert torch.allclose(prior.log_prob(values).double(), reference.log_prob(values.double()), rtol=1e-5)
    q = dist.Normal(torch.tensor(0.3).double(), 0.05)
    assert prior.divergence_bound(q) == approx(quadrature_kl(q, reference), abs=1e-3)


def test_the_gradients_that_are_written_by_hand_match_finite_differences():
    def everything(logits, locs, variances):
        stacked, prior = DiagonalNormal(locs, variance=variances), dist.Normal(0.3, 0.7)
        collapsed = blended(logits.softmax(0), stacked)
        bound = matched_bound(logits, logits.flip(0), diagonal_kl(stacked, prior, kept=2))
        return (
            collapsed.mean,
            collapsed.variance,
            bound,
            weighted_sum(logits[:, 0], locs),
            ScaleMixture(locs.detach() * 0 + 0.1, 0.3, 2.0, 0.4).divergence_bound(stacked),
            diagonal_kl(stacked, prior, kept=1),
            diagonal_kl(stacked, prior),
        )

    assert torch.autograd.gradcheck(everything, [(0.2 + torch.rand(3, 4).double()).requires_grad_() for _ in range(3)])


def test_many_gates_at_once_have_the_relaxed_distribution():
    logits = torch.tensor([0, 0.7, -0.5])
    q = cl.MixtureDistribution(logits[:, None].expand(3, 30_000), dist.Normal(torch.zeros(3, 30_000), 1.0), 0.5)
    stock_draws = dist.RelaxedOneHotCategorical(torch.tensor(0.5), logits=logits).sample([30_000])
    assert all(
        stats.ks_2samp(ours, theirs).pvalue > 0.001 for ours, theirs in zip(q.draw_gate(), stock_draws.T, strict=True)
    )


@pytest.mark.parametrize(
    ("draw", "law"), [(lambda like: normal_noise(like.shape, like), stats.norm), (gumbel_noise, stats.gumbel_r)]
)
def test_tabled_noise_has_its_law_in_each_place_and_follows_the_seed(draw, law):
    like = torch.empty(3, 1000)
    draws = torch.stack([draw(like) for _ in range(3000)]).flatten(1)
    assert min(stats.kstest(draws[:, place], law.cdf).pvalue for place in (0, 255, 256, 2999)) > 1e-3
    assert (draws[:, ::7].T.corrcoef() - torch.eye(429)).abs().max() < 0.13
    torch.manual_seed(1)
    first = draw(like)
    torch.manual_seed(1)
    assert torch.equal(first, draw(like))
