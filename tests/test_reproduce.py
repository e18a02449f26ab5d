import json
import runpy

import pandas
import pyro.distributions as dist
import pytest
import torch
from support import ROOT, approx

import pyro_cl as cl
from pyro_cl.cli import main
from pyro_cl.experiments import catalogue, reproduce
from pyro_cl.experiments.specs import build_method, build_model, stream_builder

TINY = """
title = "A <tiny> one"
note = "Two parts."
seeds = 2
stream = { data = "digits", stream = "disjoint", validation = 0.2 }
model.hidden = [20]
settings = { epochs = 4, batch_size = 64 }
methods.IMM = { method = "imm" }

[parts.first]
methods.plain = { method = "finetune", epochs = 1, grid.lr = [1e-9, 0.01] }
published = { IMM = "above 90" }
merges.mean = { of = "IMM", merge = "mean" }

[parts."the second"]
stream = { stream = "permuted", tasks = 4 }
"""


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    (tmp_path / "tiny.toml").write_text(TINY)
    monkeypatch.setattr(catalogue, "_FOLDER", tmp_path)
    monkeypatch.chdir(tmp_path)


def test_parts_inherit_from_their_file_and_merges_equal_runs_of_their_own(tiny):
    runs = cl.reproduce("tiny", "out", parts=["first"]).runs().set_index(["method", "seed"])
    stream = cl.streams.disjoint(cl.datasets.load("digits"), validation=0.2, seed=1)
    model = cl.BayesianNet(cl.MLP([64, 20, 10]))

    def acc(score_on="test", **settings):
        return cl.run(model, cl.IMM(epochs=4, batch_size=64, **settings), stream, seed=1, score_on=score_on).acc

    assert runs.loc[("IMM", 1), "acc"] == approx(acc())
    assert runs.loc[("mean", 1), "acc"] == approx(acc(merge="mean"))
    curves = pandas.read_csv("out/first/alpha.csv").query("seed == 1 and scored_on == 'validation'")
    best = curves.loc[curves["acc"].idxmax()]
    assert best["acc"] == approx(acc("validation", merge="mean", alpha=best["alpha"]))
    assert runs.loc[("mean, tuned", 1), "acc"] == approx(acc(merge="mean", alpha=best["alpha"]))


def test_the_command_writes_its_tables_and_resumes(tiny, tmp_path, capsys):
    assert main(["reproduce", "tiny", "--quick", "--out", "out"]) == 0
    first, page = (tmp_path / "out/runs.csv").read_text(), (tmp_path / "out/report.html").read_text()
    assert "A &lt;tiny&gt; one, a quick run" in page
    assert "above 90" in page
    (path,) = tmp_path.glob("out/the-second/runs/*/result.json")
    result = json.loads(path.read_text())
    assert (len(result["tasks"]), result["config"]["method"]["epochs"]) == (3, approx(0.6))
    assert main(["reproduce", "tiny", "--quick", "--out", "out"]) == 0
    assert (tmp_path / "out/runs.csv").read_text() == first  # with the same seconds
    assert main(["reproduce", "tiny", "--out", "out"]) == 1
    assert "its quick is True, not False" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"), [(["tinny"], "one of tiny, not 'tinny'"), (["tiny", "--part", "x"], "first, the second")]
)
def test_a_wrong_name_is_answered_with_the_right_ones(tiny, tmp_path, capsys, options, message):
    assert main(["reproduce", *options]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


def test_the_command_lists_every_experiment(capsys):
    assert main(["reproduce"]) == 0
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines() if not line.startswith(" ")]
    assert listed == catalogue.names()
    assert "phan-table1" in listed


@pytest.mark.parametrize("name", [name for name in catalogue.names() if name != "phan-fig1"])
def test_each_shipped_sweep_names_methods_that_exist(name):
    for sweep in reproduce.sweeps_of(catalogue.experiment(name)).values():
        methods = {label: build_method(spec) for label, spec in reproduce.quickened(sweep)["methods"].items()}
        merged = [label + end for label in sweep.get("merges", ()) for end in ("", ", tuned")]
        assert {*sweep.get("published", ()), *sweep.get("versus", ())} <= {*methods, *merged}


def test_figure_1_finds_the_papers_mixture_and_both_gaussian_optima(tmp_path):
    table = cl.reproduce("phan-fig1", tmp_path).table().set_index("guide")
    assert table.loc["mixture", "weight"].tolist() == approx([0.754, 0.246], abs=0.01)
    assert table["sd"].tolist()[:2] == approx([0.238, 0.587], abs=0.01)


def test_the_manuals_generated_parts_are_current():
    pages = runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]()
    assert [path.name for path, text in pages.items() if path.read_text(encoding="utf-8") != text] == []


def test_a_sweep_can_name_a_convnet():
    stream = stream_builder({"stream": "split", "tasks": 2})(0)
    model = build_model({"net": "convnet", "hidden": [8]}, stream)
    assert cl.run(model, cl.VCL(cl.Kronecker(), epochs=30), stream, draws=4).acc > 0.85
    with pytest.raises(ValueError, match="gain is no setting of the network convnet"):
        build_model({"net": "convnet", "gain": 2}, stream)


def test_a_share_of_the_variance_narrows_the_draws_and_leaves_the_kl():
    model = cl.BayesianNet(torch.nn.Linear(1, 1, bias=False), cl.likelihoods.Gaussian(noise=1.0))
    x, y = torch.full((1, 1), 2.0), torch.zeros(1)
    guide = cl.Guide(model, cl.MeanField(), args=(x, y), init_scale=1.0)
    whole, half = (cl.BoundELBO(40_000, variance_share=s).evaluate(model, guide, (x, y), {}) for s in (None, 0.5))
    at_the_mean = dist.Normal(2 * guide.posterior()["weight"].mean, 1.0).log_prob(y).item()
    assert [whole.log_likelihood.item(), half.log_likelihood.item()] == approx(
        [at_the_mean - 2, at_the_mean - 1], abs=0.06
    )
    assert half.kl == whole.kl
    learner = cl.Learner(model, cl.VCL(cl.MeanField(), epochs=1, variance_share=0.25)).update(x, y)
    spread = learner.predict(x, draws=4000).epistemic_stddev.item()
    assert spread == approx(learner.posterior["weight"].stddev.item(), rel=0.05)
