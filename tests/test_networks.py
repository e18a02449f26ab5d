"""Any network as a Bayesian one."""

import copy

import pyro
import pytest
import torch
from support import blobs, small_net
from torch import nn

import pyro_cl as cl


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm, self.out = (nn.Embedding(5, 4), nn.LSTM(4, 4, batch_first=True), nn.Linear(4, 3))

    def forward(self, x):
        return self.out(self.lstm(self.embedding(x))[0][:, -1])


class Attentive(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.out = nn.Embedding(5, 4), nn.Linear(4, 3)
        self.block = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)

    def forward(self, x):
        return self.out(self.block(self.embedding(x)).mean(1))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.out = nn.Embedding(5, 4), nn.Linear(4, 5)
        self.out.weight = self.embedding.weight

    def forward(self, x):
        return self.out(self.embedding(x).mean(1).tanh())


def convolutional():
    layers = (nn.Conv2d(2, 4, 3, padding=1, stride=2), nn.BatchNorm2d(4), nn.ReLU(True), nn.Conv2d(4, 2, 2, groups=2))
    return nn.Sequential(*layers, nn.Flatten(), nn.LayerNorm(8), nn.Linear(8, 3))


def resnet():
    from torchvision.models.resnet import BasicBlock, ResNet

    net = ResNet(BasicBlock, [1, 1, 1, 1], num_classes=3)
    net.layer3, net.layer4, net.fc = nn.Identity(), nn.Identity(), nn.Linear(128, 3)  # for a quick test
    return net


def tokens():
    return torch.randint(5, (12, 6))


NETWORKS = {
    "convolutional": (convolutional, lambda: torch.randn(12, 2, 6, 6)),
    "1-d": (
        lambda: nn.Sequential(nn.Conv1d(2, 3, 2, dilation=2), nn.Flatten(), nn.Linear(9, 3)),
        lambda: torch.randn(12, 2, 5),
    ),
    "recurrent": (Recurrent, tokens),
    "attentive": (Attentive, tokens),
    "tied": (Tied, tokens),
    "resnet": (resnet, lambda: torch.randn(12, 3, 16, 16)),
}
Y = torch.arange(12) % 3


@pytest.mark.parametrize("kind", NETWORKS)
@pytest.mark.parametrize("family", [cl.Mixture(2), cl.Kronecker(widest=200)])
def test_each_kind_trains_over_two_tasks_and_stays_unchanged(kind, family):
    net, x = (make() for make in NETWORKS[kind])
    before = copy.deepcopy(net.state_dict())
    learner = cl.Learner(cl.BayesianNet(net), cl.VCL(family, epochs=2, particles=2))
    first, second = (learner.update(x, Y).posterior for _ in range(2))
    draws = second.sample([2])
    assert set(second) == dict(net.named_parameters()).keys()
    for name in second:
        assert not torch.equal(first[name].mean, second[name].mean)
        assert not torch.equal(*draws[name])
    assert learner.predict(x, draws=4).mutual_information.max() > 0
    assert all(torch.equal(value, before[name]) for name, value in net.state_dict().items())
    assert all(module.training for module in net.modules())


@pytest.mark.parametrize("kind", NETWORKS)
def test_every_weight_gets_a_gradient_from_the_likelihood(kind):
    net, x = (make() for make in NETWORKS[kind])
    model = cl.BayesianNet(net)
    guide = cl.Guide(model, cl.MeanField(), args=(x, Y))
    cl.BoundELBO(2, kl_weight=0.0).loss_and_grads(model, guide, x, Y)
    assert [name for name, parameter in guide.named_parameters() if not parameter.grad.any()] == []


@pytest.mark.parametrize("kind", [kind for kind in NETWORKS if kind != "resnet"])
@pytest.mark.parametrize("batch_size", [1, 5, 12])
def test_the_fisher_equals_a_loop_over_examples(kind, batch_size):
    net, x = (make() for make in NETWORKS[kind])
    found = cl.fisher(cl.BayesianNet(net), x, Y, batch_size=batch_size)
    net.eval()
    each = [torch.autograd.grad(net(x[[i]]).log_softmax(-1)[0, Y[i]], list(net.parameters())) for i in range(12)]
    for (name, _), gradients in zip(net.named_parameters(), zip(*each, strict=True), strict=True):
        assert torch.allclose(found[name], torch.stack(gradients).square().mean(0), atol=1e-6, rtol=1e-3), name


def test_batch_norm_statistics_are_learned_on_the_first_task_only():
    x = torch.randn(12, 2, 6, 6) + 3
    for method in (cl.VCL(cl.MeanField(), epochs=3), cl.EWC(epochs=3)):
        learner = cl.Learner(cl.BayesianNet(convolutional()), method)
        first = learner.update(x, Y).state["weights"]["1.running_mean"].clone()
        learner.predict(5 * x)
        assert first.abs().sum() > 0
        assert torch.equal(learner.update(-x, Y).state["weights"]["1.running_mean"], first)


def test_parameters_can_be_bayesian_point_or_frozen():
    model = small_net(bayesian="heads.*", frozen=["body.0.bias"])
    learner = cl.Learner(model, cl.VCL(cl.MeanField(), epochs=3))
    start = learner.state["weights"]
    weights = learner.update(*blobs()).state["weights"]
    assert set(learner.posterior) == {"heads.0.weight", "heads.0.bias"}
    assert not torch.equal(weights["body.0.weight"], start["body.0.weight"])
    assert torch.equal(weights["body.0.bias"], model.net.body[0].bias)
    with pytest.raises(ValueError, match=r"'bdy\.\*' matches no parameter"):
        small_net(point=["bdy.*"])


def test_stock_svi_trains_point_parameters_without_changing_the_network():
    model, (x, y) = small_net(point=["body.*"]), blobs()
    before = model.net.body[0].weight.clone()
    pyro.infer.SVI(model, cl.Guide(model, args=(x, y)), pyro.optim.Adam({}), cl.BoundELBO()).step(x, y)
    assert torch.equal(model.net.body[0].weight, before)
    assert not torch.equal(model.values["body.0.weight"], before)


def test_pretrained_weights_are_kept_and_centre_the_prior():
    model, (x, y) = small_net(pretrained="body.*", prior_scale=1e-3), blobs()
    posterior = (
        cl.Learner(model, cl.VCL(cl.MeanField(), epochs=300, lr=0.02, kl_weight=1.0), seed=3).update(x, y).posterior
    )
    assert torch.allclose(posterior["body.0.weight"].mean, model.net.body[0].weight, atol=0.01)
    assert posterior["heads.0.weight"].mean.abs().max() < 0.01


@pytest.mark.parametrize("method", [cl.VCL(cl.Mixture(2), lr=0.02), cl.IMM(), cl.EWC(lr=0.02)])
def test_a_head_can_be_added_between_updates(method):
    net = cl.MultiHead(nn.Sequential(nn.Linear(4, 16), nn.Tanh()), 16, 2)
    learner = cl.Learner(cl.BayesianNet(net), method).update(*blobs())
    x, y = blobs(90, classes=3)
    learner.update(x, y, head=net.add_head(3))
    assert (learner.predict(x, head=1).mode == y).float().mean() > 0.85
    assert learner.predict(x, head=0).probs.shape == (90, 2)


class Halving(nn.Linear):
    def forward(self, x):
        return super().forward(x.div_(2) if self.in_place else x / 2)


@pytest.mark.parametrize("method", [cl.VCL(cl.MeanField(), epochs=25), cl.LwF(epochs=25)])
def test_a_network_that_changes_its_input_in_place_acts_as_one_that_does_not(method):
    x, predictions = torch.randn(2100, 4), []
    given = x.clone()
    for in_place in (False, True):
        net = Halving(4, 2)
        net.in_place = in_place
        learner = cl.Learner(cl.BayesianNet(net), method)
        for rows in (given[:50], given[50:100]):
            learner.update(rows, rows[:, 0] > 0)
        predictions.append(learner.predict(given).probs)
    assert torch.equal(given, x)
    torch.testing.assert_close(*predictions)


def test_draws_of_a_bayesian_head_share_the_passes_through_its_frozen_convolutions():
    net, passes = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(8, 2)), []
    net[0].register_forward_hook(lambda *_: passes.append(1))
    x = torch.randn(20, 1, 4, 4)
    learner = cl.Learner(cl.BayesianNet(net, frozen="0.*"), cl.VCL(cl.MeanField(), epochs=1)).update(x, [0, 1] * 10)
    passes.clear()
    learner.predict(x, draws=100)
    assert 0 < len(passes) < 10


def test_a_pooled_image_that_changes_in_place_gets_the_gradient_of_a_plain_network():
    net = nn.Sequential(nn.Conv2d(1, 3, 3), nn.MaxPool2d(2), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(12, 2))
    x, y = torch.randn(8, 1, 6, 6), torch.arange(8) % 2
    method = cl.Finetune(epochs=1, optimizer="sgd", lr=1.0)
    learned = cl.Learner(cl.BayesianNet(net, pretrained=True), method).update(x, y).state["weights"]
    nn.functional.cross_entropy(net(x), y).backward()
    for name, weight in net.named_parameters():
        torch.testing.assert_close(learned[name], weight - weight.grad)
