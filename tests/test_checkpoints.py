import errno
import multiprocessing
import os
import random
import time
from pathlib import Path

import pytest
import torch
from support import METHODS, blobs, constrained, same_state, small_net, small_stream

import pyro_cl as cl
from pyro_cl import checkpoint

FIXTURES = Path(__file__).parent / "checkpoints"


@pytest.fixture
def saved(tmp_path):
    cl.Learner(small_net(), METHODS["vcl"]).update(*blobs()).save(tmp_path / "run.pt")
    return tmp_path / "run.pt"


@pytest.mark.parametrize("name", METHODS)
def test_format_1_opens_predicts_as_it_did_and_trains_on(name):
    learner = cl.Learner.load(FIXTURES / f"format-1-{name}.pt", small_net(2))
    stream, expected = small_stream(), checkpoint.read(FIXTURES / f"format-1-{name}.pt")["extra"]
    assert torch.allclose(learner.predict(expected["x"], head=0, draws=1000).probs, expected["probs"], atol=0.05)
    learner.recall(stream.tasks[:1])
    assert len(learner.update(stream[1]).history) == 2


@pytest.mark.parametrize("name", [name for name in METHODS if name != "coreset"])
def test_a_checkpoint_holds_no_examples(name, tmp_path):
    x, y = blobs(100)
    cl.Learner(small_net(), METHODS[name]).update(x, y).save(tmp_path / "run.pt")
    content = (tmp_path / "run.pt").read_bytes()
    assert not any(row.numpy().tobytes() in content for row in x)


@pytest.mark.parametrize(
    "family", [cl.FullCovariance(), cl.Mixture(2, cl.NeuralScale(), gate="weight"), cl.Auto("AutoNormal")]
)
def test_constrained_sites_survive(family, tmp_path):
    learner = cl.Learner(constrained, cl.VCL(family, epochs=3, lr=0.1), local=[]).update(torch.ones(2))
    learner.save(tmp_path / "run.pt")
    loaded, draws = cl.Learner.load(tmp_path / "run.pt", constrained), learner.posterior.sample([3])
    assert torch.equal(loaded.posterior.log_prob(draws), learner.posterior.log_prob(draws))
    assert same_state(loaded.update(torch.ones(2)).state, learner.update(torch.ones(2)).state)


class Payload:
    def __reduce__(self):
        return pytest.fail, ("the checkpoint ran code",)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-200]), "cut short"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"lr", b"rl")), "damaged"),
        (lambda path: torch.save({"weight": torch.ones(2)}, path), "not a pyro-cl checkpoint"),
        (lambda path: torch.save(Payload(), path), "not a pyro-cl checkpoint"),
        (lambda path: torch.save(torch.load(path) | {"format": 2}, path), "format 2"),
    ],
)
def test_a_bad_checkpoint_is_refused(saved, spoil, message):
    spoil(saved)
    with pytest.raises(ValueError, match=message):
        cl.Learner.load(saved, small_net())


@pytest.mark.parametrize(
    "net",
    [cl.MLP([4, 7, 2]), cl.MLP([4, 6, 2], activation=torch.nn.Tanh), cl.MLP([4, 6, 6, 2])],
    ids=["width", "tanh", "depth"],
)
def test_a_different_model_is_refused(saved, net):
    with pytest.raises(ValueError, match="different model"):
        cl.Learner.load(saved, cl.BayesianNet(net))


def test_a_full_disk_leaves_the_last_checkpoint_whole(saved, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before, learner = saved.read_bytes(), cl.Learner.load(saved, small_net()).update(*blobs())
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left"):
        learner.save(saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


def run_into(name, folder):
    return cl.run(small_net(4), METHODS[name], small_stream(4), out=folder, draws=4)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.parametrize("name", METHODS)
def test_a_run_that_is_killed_and_repeated_is_bit_identical(name, tmp_path):
    unbroken, moments = run_into(name, tmp_path / "unbroken"), random.Random(name)
    for _ in range(3):
        process = multiprocessing.get_context("fork").Process(target=run_into, args=(name, tmp_path / "killed"))
        process.start()
        time.sleep(moments.uniform(0.1, 0.45) * unbroken.seconds)
        process.kill()
        process.join()
    resumed = run_into(name, tmp_path / "killed")
    assert (resumed.accuracy_matrix == unbroken.accuracy_matrix).all()
    assert (resumed.nll, resumed.logs) == (unbroken.nll, unbroken.logs)
    assert same_state(*(checkpoint.read(tmp_path / run / "checkpoint.pt")["state"] for run in ("unbroken", "killed")))
