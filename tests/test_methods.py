import dataclasses

import pyro.distributions as dist
import pytest
import torch
from support import METHODS, QUICK, approx, blobs, normal_mean, same_state, small_net, small_stream
from torch import nn
from torch.nn import functional

import pyro_cl as cl
from pyro_cl.methods.coreset import k_center
from pyro_cl.methods.training_layers import TrainingLayers

ADAM = QUICK | {"optimizer": "adam"}
VARIANTS = {
    "ucb-mixture-sgd": cl.UCB(cl.Mixture(2), optimizer="sgd", lr=0.3, epochs=30, kl="sampled"),
    "dropout": cl.Finetune(dropout=0.2, **QUICK),
    "transfers": cl.Finetune(l2=0.01, drop=0.3, later_epochs=0.5, batch_size=30, **QUICK),
    "last-layer": cl.Finetune(last_layer=True, **QUICK),
    "ewc-online-kronecker": cl.EWC(online=True, decay=0.9, precision="kronecker", **QUICK),
    "mean-imm": cl.IMM("mean", reference="merged", distil=1.0, **ADAM),
    "imm-kronecker": cl.IMM(precision="kronecker", transfer=False, heads="naive", **ADAM),
    "bagging-transfer": cl.Bagging(transfer=True, **QUICK),
    **{
        f"coreset-{name}": cl.Coreset(METHODS[name], 8, "k-center", epochs=3)
        for name in ("imm", "bagging", "joint", "ucb")
    },
}


@pytest.mark.parametrize("name", METHODS | VARIANTS)
def test_every_method_passes_check_method(name):
    cl.testing.check_method((METHODS | VARIANTS)[name])


@pytest.mark.parametrize("name", METHODS)
def test_every_method_does_regression(name):
    x = torch.randn(200, 4)
    method = METHODS[name] if name == "coreset" else dataclasses.replace(METHODS[name], epochs=100)
    learner = cl.Learner(cl.BayesianNet(cl.MLP([4, 16, 1]), "gaussian"), method)
    for rows in (slice(100), slice(100, None)):
        learner.update(x[rows], x[rows, 0] + 0.2 * torch.randn(100))
    assert (learner.predict(x).mean - x[:, 0]).std() < 0.4


@dataclasses.dataclass(frozen=True)
class Careless(cl.Finetune):
    def update(self, model, state, episode):
        state["weights"]["body.0.bias"] += 1e-3
        return super().update(model, state, episode)


def test_check_method_catches_a_method_that_changes_its_state():
    with pytest.raises(AssertionError, match="changed the state"):
        cl.testing.check_method(Careless(**QUICK))


def linear_model(noise=0.5):
    return cl.BayesianNet(nn.Linear(3, 1), cl.likelihoods.Gaussian(noise))


def test_the_fisher_of_a_linear_gaussian_model_is_its_hessian():
    x = torch.randn(20_000, 3) * torch.tensor([1.0, 2.0, 0.1])
    found = cl.fisher(linear_model(), x)
    assert torch.allclose(found["weight"][0], x.square().mean(0) / 0.25, rtol=0.06)
    assert found["bias"].item() == approx(4.0, rel=0.04)


def test_the_fisher_of_a_classifier_is_the_expectation_over_its_own_labels():
    model, x = cl.BayesianNet(cl.MLP([4, 5, 3])), 3 * torch.randn(6, 4)
    probs = model.net(x).softmax(-1).detach()
    exact = sum(probs[i, c] * cl.fisher(model, x[[i]], [c])["body.0.weight"] for i in range(6) for c in range(3)) / 6
    assert torch.allclose(cl.fisher(model, x.repeat(3000, 1))["body.0.weight"], exact, rtol=0.05, atol=1e-5)


def plain_loop(weights, x, y, steps, lr, penalty=lambda weights: 0.0):
    weights = {name: w.clone().requires_grad_() for name, w in weights.items()}
    optimizer = torch.optim.SGD(weights.values(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        (functional.cross_entropy(logits(weights, x), y) + penalty(weights)).backward()
        optimizer.step()
    return weights


NET = cl.MLP([4, 6, 2])
SGD = {"optimizer": "sgd", "lr": 0.1, "epochs": 5, "batch_size": None}


def logits(weights, x):
    return torch.func.functional_call(NET, weights, (x,))


@pytest.mark.parametrize("name", ["finetune", "l2", "ewc", "lwf", "joint"])
def test_a_third_task_follows_the_methods_equation(name):
    method = {
        "finetune": cl.Finetune(**SGD),
        "l2": cl.Finetune(l2=0.3, **SGD),
        "ewc": cl.EWC(strength=5.0, **SGD),
        "lwf": cl.LwF(strength=2.0, temperature=1.0, **SGD),
        "joint": cl.Joint(**SGD),
    }[name]
    learner, tasks = cl.Learner(cl.BayesianNet(NET), method), [blobs(rows) for rows in (20, 30, 40)]
    states = [learner.update(x * (-1) ** i, y).state for i, (x, y) in enumerate(tasks)]
    olds, (x, y) = [state["weights"] for state in states[:2]], tasks[2]

    def penalty(weights):
        if name == "l2":
            return 0.3 * sum((weights[n] - olds[1][n]).square().sum() for n in weights)
        if name == "lwf":
            return 2.0 * sum(functional.cross_entropy(logits(weights, x), logits(old, x).softmax(-1)) for old in olds)
        if name != "ewc":
            return 0.0
        totals = [
            {p["names"][0]: p["values"].view_as(weights[p["names"][0]]) for p, _ in s["terms"]} for s in states[:2]
        ]
        fishers = totals[0], {n: totals[1][n] - totals[0][n] for n in weights}
        return 2.5 * sum(
            (f[n] * (weights[n] - old[n]) ** 2).sum() for f, old in zip(fishers, olds, strict=True) for n in weights
        )

    if name == "joint":
        x, y = torch.cat([tasks[0][0], -tasks[1][0], x]), torch.cat([task[1] for task in tasks])
    for key, expected in plain_loop(olds[1], x, y, 5, 0.1, penalty).items():
        assert torch.allclose(states[2]["weights"][key], expected, atol=1e-5)


def test_a_fraction_of_an_epoch_is_that_share_of_the_steps():
    learner = cl.Learner(small_net(), cl.Finetune(epochs=2, later_epochs=0.3, batch_size=10))
    assert [learner.update(*blobs(100)).history[-1]["log"][-1]["step"] for _ in range(2)] == [20, 3]


@pytest.mark.parametrize("layer", [nn.Linear(3, 2), nn.Conv1d(3, 2, 1)])
def test_the_expectation_of_drop_transfer_is_the_undropped_layer(layer):
    model, x = cl.BayesianNet(layer), torch.randn(1, 3, *[2] * (layer.weight.dim() - 2))
    weights = model.network.tensors()
    layers = TrainingLayers(model, weights, 0.5, {"weight": torch.randn_like(layer.weight)})
    outputs = model.network.outputs(layers.weights(), x.expand(200_000, *x.shape[1:]), 0)
    assert torch.allclose(outputs.mean(0), layer(x)[0], atol=0.02)
    assert len(outputs.flatten(1)[:, 0].round(decimals=4).unique()) == 2**3  # one mask entry for each node


class Backwards(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.bottom = nn.Linear(5, 2), nn.Linear(4, 5)

    def forward(self, x):
        return self.top(self.bottom(x))


def test_last_layer_fine_tuning_trains_the_layer_that_runs_last():
    learner = cl.Learner(cl.BayesianNet(Backwards()), cl.Finetune(last_layer=True, epochs=2))
    first, second = (learner.update(*blobs()).state["weights"] for _ in range(2))
    assert {name for name in first if not torch.equal(first[name], second[name])} == {"top.weight", "top.bias"}


@pytest.mark.parametrize("name", ["finetune", "ewc", "lwf", "imm", "ucb", "vcl"])
def test_an_old_head_does_not_move(name):
    learner = cl.Learner(small_net(2), METHODS[name])

    def head():
        is_point = isinstance(learner.method, cl.PointMethod)
        weights = learner.method.weights(learner.model, learner.state) if is_point else learner.posterior.joint.means()
        return weights["heads.0.weight"]

    learner.update(*blobs(), head=0)
    before = head()
    learner.update(*blobs(), head=1)
    assert torch.allclose(head(), before, atol=1e-7, rtol=0)


def imm(heads=1, tasks=3, **settings):
    learner = cl.Learner(small_net(heads), cl.IMM(**ADAM | settings))
    for task in range(tasks):
        x, y = blobs()
        learner.update(x.roll(task, 1), y, task if heads > 1 else 0)
    return learner


def merged(learner, name="body.0.weight", **changes):
    return learner.retuned(**changes).method.weights(learner.model, learner.state)[name]


def parts(learner, name="body.0.weight"):
    networks = learner.state["networks"]
    fishers = [next(f["values"] for f in network["fishers"] if f["names"] == (name,)) for network in networks]
    return torch.stack([network["weights"][name] for network in networks]), torch.stack(fishers)


def test_imm_follows_its_equations_at_any_alpha_without_retraining():
    learner, alphas = imm(), torch.tensor([0.1, 0.3, 0.6]).view(3, 1, 1)
    means, fishers = parts(learner)
    mean, weighted = (alphas * means).sum(0), alphas * (fishers + 1e-8)
    assert torch.allclose(merged(learner, merge="mean", alpha=[1, 3, 6]), mean, atol=1e-6)
    assert torch.allclose(merged(learner, alpha=[1, 3, 6]), (weighted * means).sum(0) / weighted.sum(0), atol=1e-5)
    assert torch.allclose(merged(learner, alpha=0.6), merged(learner, alpha=[0.2, 0.2, 0.6]))
    precisions = 60 * fishers + learner.model.bind(learner.state["weights"]).prior("body.0.weight").scale ** -2
    posteriors = [
        learner.retuned(merge=merge, alpha=[1, 3, 6]).posterior["body.0.weight"] for merge in ("mean", "mode")
    ]
    assert torch.allclose(posteriors[0].variance, (alphas * (1 / precisions + (means - mean) ** 2)).sum(0), rtol=1e-4)
    assert torch.allclose(posteriors[1].variance, 1 / (alphas * precisions).sum(0), rtol=1e-4)


@pytest.mark.parametrize("precision", ["diagonal", "kronecker"])
def test_equal_precisions_turn_mode_imm_into_mean_imm(precision):
    learner = imm(precision=precision)
    for network in learner.state["networks"]:
        network["fishers"] = learner.state["networks"][0]["fishers"]
    assert torch.allclose(merged(learner, damping=1e-4), merged(learner, merge="mean"), atol=1e-3)


@pytest.mark.parametrize("precision", ["diagonal", "kronecker"])
def test_the_merged_gaussian_can_be_a_prior(precision):
    learner, (x, y) = imm(precision=precision), blobs()
    next_model = cl.with_prior(learner.model, learner.posterior)
    guide = cl.Guide(next_model, cl.Kronecker() if precision == "kronecker" else cl.MeanField(), args=(x, y))
    assert torch.allclose(guide.joint().means()["body.0.weight"], merged(learner), atol=1e-5)
    assert cl.BoundELBO().evaluate(next_model, guide, (x, y), {}).kl.item() == approx(0, abs=1e-3)


@pytest.mark.parametrize(
    "method", [cl.IMM(precision="kronecker", l2=0, drop=0), cl.EWC(strength=1.0, precision="kronecker")]
)
def test_a_kronecker_precision_finds_the_joint_least_squares_fit(method):
    xs = [torch.randn(3000, 3) @ torch.randn(3, 3) + torch.randn(3) for _ in range(2)]
    ys = [x @ torch.randn(3) for x in xs]
    settings = {"optimizer": "adam", "lr": 0.1, "epochs": 600, "batch_size": None, "schedule": "cosine"}
    learner = cl.Learner(linear_model(), dataclasses.replace(method, **settings))
    for x, y in zip(xs, ys, strict=True):
        learner.update(x, y)
    design = functional.pad(torch.cat(xs), (0, 1), value=1.0)
    best = design @ torch.linalg.lstsq(design, torch.cat(ys)[:, None]).solution[:, 0]
    assert (learner.predict(torch.cat(xs)).mean - best).std() < 0.06 * (best - torch.cat(ys)).std()


def test_separate_heads_are_merged_as_in_appendix_d3():
    learner = imm(heads=2, tasks=2)
    old, new = (network["weights"] for network in learner.state["networks"])
    sizes = [weights["body.0.weight"].abs().mean() for weights in (old, new)]
    share, name = sizes[0] / sum(sizes), "heads.1.weight"
    assert torch.allclose(merged(learner, name), (old[name] + share * new[name]) / (1 + share), atol=1e-6)
    assert torch.allclose(merged(learner, name, heads="mean"), (old[name] + new[name]) / 2, atol=1e-6)
    assert torch.allclose(
        merged(learner, name, heads="naive", damping=1e-20)[:, new[name].abs().sum(0).argmax()],
        new[name][:, new[name].abs().sum(0).argmax()],
        atol=1e-4,
    )
    x, y = blobs()
    assert (learner.retuned(alpha=0.0).predict(x.roll(1, 1), head=1).mode == y).float().mean() > 0.7


def test_the_alpha_curve_runs_from_the_first_network_to_the_second():
    stream = small_stream(scenario="class", validation=0.2)
    learner = cl.Learner(cl.BayesianNet(cl.MLP([4, 16, 4])), METHODS["imm"]).update(stream[0]).update(stream[1])
    curve = cl.alpha_curve(learner, stream, [0.0, 1.0]).pivot(index="alpha", columns="task", values="accuracy")
    assert curve.loc[0.0, "0/1"] > 0.9 > curve.loc[0.0, "2/3"]
    assert curve.loc[1.0, "2/3"] > 0.9


@pytest.mark.parametrize(
    ("locs", "scales", "weights"),
    [
        ([[0, 0], [1, 1]], [[1, 0.22], [0.22, 1]], [1, 1]),  # three modes from two components
        ([[0, 0], [1.5, 0]], [[1, 1], [1, 1]], [1, 1]),
        ([[-1, 0], [1, 0]], [[0.5, 1], [0.5, 1]], [1, 1]),  # a saddle at the equal shares
        ([[0, 0], [2, 0.5], [-1, 2]], [[0.5, 0.8], [0.7, 0.3], [0.4, 0.4]], [0.5, 0.3, 0.2]),
    ],
)
def test_the_mode_finder_agrees_with_a_dense_grid(locs, scales, weights):
    axis = torch.linspace(-3, 3, 601, dtype=torch.float64) + 1e-3
    grid = torch.cartesian_prod(axis, axis)
    components = dist.Normal(torch.tensor(locs).double(), torch.tensor(scales).double()).to_event(1)
    density = dist.MixtureSameFamily(dist.Categorical(torch.tensor(weights).double()), components).log_prob(grid)
    peaks = grid[functional.max_pool2d(density.view(1, 601, 601), 9, 1, 4).flatten() == density]
    modes, alphas = cl.find_modes(locs, scales, weights)
    assert len(modes) == len(peaks)
    assert torch.cdist(modes, peaks).amin(1).max() < 0.02
    assert torch.allclose(cl.ridgeline(locs, scales, alphas), modes)


def test_ucbs_defaults_learn_a_first_task_of_bright_images():
    y = torch.randint(2, (1000,))
    x = 0.7 * torch.rand(1000, 784) + 0.3 * torch.rand(2, 784)[y]
    learner = cl.Learner(cl.BayesianNet(cl.MLP([784, 100, 100, 2])), cl.UCB(cl.MeanField(), epochs=30)).update(x, y)
    assert (learner.predict(x, draws=4).mode == y).float().mean() > 0.95


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_ucb_scales_each_step_by_sigma_and_trains_sigma(optimizer):
    method = cl.UCB(
        cl.MeanField(), epochs=1, batch_size=None, lr=0.5, optimizer=optimizer, init_scale=1e-3, kl_weight=0.0
    )
    learner, (x, y) = cl.Learner(cl.BayesianNet(nn.Linear(4, 2)), method), blobs()
    first, second = (learner.update(x, 1 - y if task else y).posterior for task in range(2))
    means = {name: first[name].mean.requires_grad_() for name in first}
    loss = functional.cross_entropy(functional.linear(x, means["weight"], means["bias"]), 1 - y)
    (gradient,) = torch.autograd.grad(loss, means["weight"])
    expected = -0.5 * first["weight"].stddev * (gradient if optimizer == "sgd" else gradient.sign())
    assert torch.allclose(second["weight"].mean - first["weight"].mean, expected, rtol=0.02, atol=1e-6)
    assert (second["weight"].stddev != first["weight"].stddev).any()


def test_k_center_takes_one_point_of_each_cluster():
    x = (torch.arange(5.0).repeat(20) * 10 + torch.rand(100))[:, None]
    assert sorted((k_center(x, 5) % 5).tolist()) == [0, 1, 2, 3, 4]


def test_a_coreset_is_held_out_and_brings_back_a_forgotten_task():
    stream, model = small_stream(scenario="class"), cl.BayesianNet(cl.MLP([4, 16, 4]))
    plain = cl.Finetune(epochs=150, lr=0.05, batch_size=None)
    assert cl.run(model, plain, stream).acc < 0.7 < 0.9 < cl.run(model, cl.Coreset(plain, 10), stream).acc
    learner = cl.Learner(model, cl.Coreset(cl.Finetune(epochs=1, batch_size=1), 10)).update(stream[0])
    assert learner.history[0]["log"][-1]["step"] == len(stream[0].train) - 10


def test_bagging_averages_its_networks_probabilities():
    learner, (x, y) = cl.Learner(cl.BayesianNet(NET), cl.Bagging(epochs=3)), blobs()
    networks = learner.update(x, y).update(x, 1 - y).state["networks"]
    expected = sum(logits(network["weights"], x).softmax(-1) for network in networks) / 2
    assert torch.allclose(learner.predict(x).probs, expected, atol=1e-6)


def test_a_loaded_joint_learner_asks_for_its_tasks(tmp_path):
    learner, (x, y) = cl.Learner(small_net(), METHODS["joint"]), blobs()
    learner.update(x, y).save(tmp_path / "run.pt")
    loaded = cl.Learner.load(tmp_path / "run.pt", small_net())
    with pytest.raises(ValueError, match="recall"):
        loaded.update(x, y)
    loaded.recall([(x, y)])
    assert same_state(loaded.update(-x, y).state, learner.update(-x, y).state)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: cl.run(small_net(2), cl.IMM(alpha=[1, 1, 1]), small_stream()), "3 alphas for 2 tasks"),
        (lambda: imm(alpha=[1, 1]), "2 alphas for 3 tasks"),
        (lambda: imm(tasks=1).retuned(lr=0.1), "cannot change after training"),
        (lambda: cl.IMM(alpha=1.5), "alpha"),
        (lambda: cl.Learner(normal_mean, cl.EWC()), "must be a cl.BayesianNet"),
        (lambda: cl.UCB(cl.Kronecker()), "scale for each weight"),
        (lambda: cl.UCB(cl.Mixture(base=cl.FullCovariance())), "scale for each weight"),
        (lambda: cl.Learner(small_net(), cl.Coreset(cl.EWC(), 60)).update(*blobs()), "Lower size"),
        (lambda: cl.VCL(cl.FullCovariance(), variances="natural"), "Kronecker or MeanField"),
        (lambda: cl.Finetune(drop=1.0), "below 1"),
        (lambda: cl.Finetune(epochs=0), "epochs"),
        (lambda: cl.Finetune(batch_size=0), "batch_size"),
        (lambda: cl.Finetune(lr=float("nan")), "lr"),
    ],
)
def test_settings_that_make_no_sense_are_refused(action, message):
    with pytest.raises(ValueError, match=message):
        action()


def test_vcls_defaults_let_a_narrow_network_learn_its_later_tasks():
    stream = cl.streams.split(cl.datasets.load("digits"))
    model = cl.BayesianNet(cl.MLP([64, 8, 2], heads=5))
    default, firm = (
        cl.run(model, cl.VCL(cl.MeanField(), epochs=75, curvature_weight=weight), stream, draws=5)
        for weight in (None, 100)
    )
    assert default.accuracy_matrix.diagonal().mean() > firm.accuracy_matrix.diagonal().mean() + 0.1
