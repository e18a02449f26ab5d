"""The galleries, the notebooks and the manual's code all run."""

import dataclasses
import re
import runpy
import shlex
import subprocess

import pyro.distributions as dist
import pytest
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal
from support import ROOT
from torch import nn

import pyro_cl as cl
from pyro_cl.cli import main


def gallery(file, name):
    return runpy.run_path(str(ROOT / "guides" / file))[name]()


FAMILIES = {
    "mean field": cl.MeanField,
    "low-rank scale": lambda: cl.MeanField(cl.LowRankScale(1)),
    "mixture": lambda: cl.Mixture(2, cl.NeuralScale(1), gate="weight"),
    "straight-through": lambda: cl.Mixture(2, estimator="straight-through", gate="network"),
    "full covariance": cl.FullCovariance,
    "low-rank covariance": cl.LowRankCovariance,
    "kronecker": cl.Kronecker,
    "kronecker mixture": lambda: cl.Mixture(2, base=cl.Kronecker()),
    "full covariance mixture": lambda: cl.Mixture(2, base=cl.FullCovariance()),
    "AutoNormal": lambda: AutoNormal,
    "AutoMultivariateNormal": lambda: AutoMultivariateNormal,
    "laplace": lambda: gallery("laplace.py", "Laplace"),
    "student t": lambda: gallery("student_t.py", "StudentT"),
    "row scale": lambda: cl.MeanField(gallery("row_scale.py", "RowScale")),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_passes_check_family(name):
    cl.testing.check_family(FAMILIES[name]())


def test_check_family_catches_a_family_whose_scale_gets_no_gradient():
    class Module(nn.Module):
        def __init__(self, block):
            super().__init__()
            self.loc, self.scale = nn.Parameter(block.loc.clone()), nn.Parameter(block.scale.clone())

        def forward(self):
            return dist.Normal(self.loc, self.scale.detach())

    @dataclasses.dataclass(frozen=True)
    class Broken(cl.Family):
        def build(self, block):
            return Module(block)

    with pytest.raises(AssertionError, match="scale gets no gradient"):
        cl.testing.check_family(Broken())


@pytest.mark.parametrize("path", sorted(ROOT.glob("models/*.py")), ids=lambda path: path.stem)
def test_each_gallery_model_runs(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert "nan" not in (capsys.readouterr().out.lower() or "nan")


def run_command(words):
    if words[0] == "make":  # CI is inside `make lint` and `make test` already.
        recipe = subprocess.run([*words, "-n", "-C", ROOT], check=True, capture_output=True, text=True).stdout
        for arguments in re.findall(r"/pyro-cl (.*)", recipe):
            run_command(["pyro-cl", *arguments.split(), "--workers", "1"])
    else:
        assert words[0] == "pyro-cl"
        assert main(words[1:]) == 0


@pytest.mark.parametrize("path", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda path: path.stem)
def test_every_code_block_in_each_page_runs(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, scope = path.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for language, code in re.findall(r"```(\w*)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            exec(code, scope)
        elif language == "toml":
            (tmp_path / "sweep.toml").write_text(code)
        elif language == "sh":
            for line in code.splitlines():
                run_command(shlex.split(line, comments=True))
        else:
            assert language == "pycon"  # from a docstring, which runs as a doctest
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page):
        assert (target := path.parent / link if link else path).exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in target.read_text(encoding="utf-8").lower()


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.ipynb")), ids=lambda path: path.stem)
def test_each_notebook_runs(path, tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=tmp_path, timeout=300)
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))
