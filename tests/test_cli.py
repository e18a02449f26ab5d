import io
import json
import subprocess
import sys

import numpy as np
import pandas
import pytest
from support import ROOT, approx

from pyro_cl.cli import main

SMALL = ["--hidden", "48", "--epochs", "40", "--lr", "0.02"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def result(folder="out"):
    with open(f"{folder}/result.json") as file:
        return json.load(file)


def table():
    rng = np.random.default_rng(0)
    kind, year = rng.integers(3, size=240), rng.choice([2020, 2021], 240)
    frame = pandas.DataFrame({"Length": 100 + 20 * kind + rng.normal(size=240), "Year": year})
    return frame.assign(Weight=3 * frame["Length"] + rng.normal(size=240), Kind=np.array(["=ant", "bee", "cod"])[kind])


def predicted(capsys, *arguments):
    capsys.readouterr()
    assert main(["predict", "out", *arguments]) == 0
    return pandas.read_csv(io.StringIO(capsys.readouterr().out))


def test_run_writes_a_result_and_a_plot_and_resumes(tmp_path, capsys):
    assert main(["run", *SMALL]) == 0
    (folder,) = tmp_path.glob("runs/*")
    first = result(folder)
    assert (first["acc"] > 0.9, np.shape(first["accuracy_matrix"])) == (True, (5, 5))
    assert first["config"]["method"]["family"]["kind"] == "Mixture"
    assert (folder / "accuracy.png").read_bytes().startswith(b"\x89PNG")
    assert f"acc {first['acc']:.4f}" in capsys.readouterr().out
    assert (main(["run", *SMALL]), result(folder)) == (0, first)


def test_options_reach_the_settings_that_they_name():
    options = "--stream permuted --tasks 2 --hidden 20 20 --components 2 --scale neural --rank 2 --gate weight "
    options += "--temperature 1,.1 --batch-size none --epochs 2 --coreset 5 --seed 3 --set init_scale=1e-2 --out out"
    assert main(["run", *options.split()]) == 0
    config = result()["config"]
    method, family = config["method"]["method"], config["method"]["method"]["family"]
    assert (config["seed"], config["method"]["size"], method["batch_size"], method["init_scale"]) == (3, 5, None, 0.01)
    assert (family["scale"], family["gate"], family["temperature"]) == (
        {"kind": "NeuralScale", "rank": 2},
        "weight",
        [1, 0.1],
    )


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        (["--guide", f"{ROOT}/guides/laplace.py:Laplace"], "Laplace"),
        (["--guide", "mean-field", "--scale", f"{ROOT}/guides/row_scale.py:RowScale"], "RowScale"),
        (["--guide", "pyro.infer.autoguide.AutoNormal"], "AutoNormal"),
        (["--guide", "mixture", "--base", "kronecker", "--components", "2"], "Kronecker"),
    ],
)
def test_families_need_no_registration(options, kind):
    assert main(["run", "--order", "0", "1", "2", "3", "--hidden", "8", "--epochs", "2", "--out", "out", *options]) == 0
    assert kind in json.dumps(result()["config"]["method"])


def test_predict_matches_columns_by_name_and_picks_each_rows_head(capsys):
    table().to_csv("data.csv", sep=";", decimal=",", index=False)
    assert (
        main(
            [
                "run",
                "--data",
                "data.csv",
                "--label",
                "kind",
                "--column",
                "year",
                "--scenario",
                "task",
                "--out",
                "out",
                "--hidden",
                "32",
            ]
        )
        == 0
    )
    table()[["Year", "Weight", "Length"]].rename(columns=str.upper).to_csv("new.csv")
    found = predicted(capsys, "new.csv")
    assert found["prediction"].tolist() == table()["Kind"].replace("=ant", "'=ant").tolist()
    assert found[["p(=ant)", "p(bee)", "p(cod)"]].sum(axis=1).tolist() == approx([1] * 240, abs=1e-4)
    table()[["Year", "Length"]].to_csv("short.csv")
    assert main(["predict", "out", "short.csv"]) == main(["predict", "out", "new.csv", "--out", "data.csv"]) == 1
    assert "no column 'Weight'" in capsys.readouterr().err


def test_predict_gives_a_regressions_intervals_in_the_files_units(capsys):
    table().to_parquet("data.parquet")
    assert (
        main(
            [
                "run",
                "--data",
                "data.parquet",
                "--label",
                "Weight",
                "--column",
                "Year",
                "--hidden",
                "32",
                "--guide",
                "kronecker",
                "--out",
                "out",
            ]
        )
        == 0
    )
    found, truth = predicted(capsys, "data.parquet"), table()["Weight"]
    assert (found["prediction"] - truth).abs().mean() < 3
    assert 0.8 < truth.between(found["lower_90"], found["upper_90"]).mean() <= 1


def test_predict_names_the_images_of_a_folder(tmp_path, capsys):
    from PIL import Image

    for number in range(20):
        (folder := tmp_path / "images" / ["red", "blue"][number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), folder.name).save(folder / f"{number}.png")
    assert main(["run", "--data", "images", "--method", "finetune", "--out", "out", *SMALL]) == 0
    assert all(row.prediction in row.file for row in predicted(capsys, "images").itertuples())


def test_compare_takes_flags_or_a_sweep_file(tmp_path):
    flags = ["--method", "ewc", "vcl", "--guide", "mean-field", "mixture", "--components", "2", "--order", "0", "1"]
    assert main(["compare", *flags, "--seeds", "1", "--hidden", "4", "--epochs", "1", "--out", "flags"]) == 0
    assert pandas.read_csv("flags/table.csv")["method"].tolist() == ["ewc", "vcl mean-field", "vcl mixture"]
    sweep = 'seeds = 2\nmodel.hidden = [8]\n[methods.tuned]\nmethod = "ewc"\nepochs = 9\ngrid.lr = [1e-9, 0.02]\n'
    (tmp_path / "sweep.toml").write_text(sweep, encoding="utf-8-sig")
    assert main(["compare", "sweep.toml", "--out", "file"]) == 0
    assert pandas.read_csv("file/table.csv")["acc"].item() > 0.8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("run --temperature 0", "temperature must be"),
        ("run --data missing.csv", "neither a file nor"),
        ("run --method ewc --components 2", "components is no setting of the method ewc"),
        ("run --guide mean-field --rank 2", "rank is no setting"),
        ("run --guide gaussian", "Unknown guide 'gaussian'"),
        ("run --guide nowhere.py:Family", "cannot be imported"),
        ("run --stream permuted --order 1 2", "order is no setting of a permuted stream"),
        ("run --method imm --set alpha=.5,.5", "2 alphas for 5 tasks"),
        ("run --method ucb --guide kronecker", "scale for each weight"),
        ("run --method finetune --optimizer sgd --lr 1e20", "task 1 is not finite"),
        ("run --device cuda:99", "not available"),
        ("compare --method ewc --particles 2", "particles is no setting"),
        ("compare missing.toml", "missing.toml"),
        ("predict nowhere new.csv", "nowhere"),
    ],
)
def test_a_mistake_gets_a_short_message(options, message, capsys):
    assert main(options.split()) == 1
    assert message in capsys.readouterr().err


def test_help_does_not_import_torch():
    output = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "pyro_cl", "--help"], capture_output=True, text=True, check=True
    )
    assert "compare" in output.stdout
    assert "torch" not in output.stderr
