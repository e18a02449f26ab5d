"""The command line's options. An option that is not given is absent, so that defaults live in the library alone."""

import argparse
import json
from pathlib import Path
from typing import Any

__all__ = ["parser"]


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="pyro-cl", description="Bayesian continual learning in Pyro.")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text, argument_default=argparse.SUPPRESS)

    run = command("run", "Run one method on one stream. With no options: mixture VCL on split digits.")
    _add_experiment(run, several=False)
    run.add_argument("--seed", type=int, help="for the stream and the training (default 0)")
    run.add_argument("--score-on", choices=["test", "validation"], help="default test")

    compare = command("compare", "Compare methods over seeds. With no options: fine-tuning and two VCL guides.")
    compare.add_argument("sweep", nargs="?", type=Path, default=None, help="a TOML file that describes the comparison")
    _add_experiment(compare, several=True)
    compare.add_argument("--seeds", type=int, help="how many (default 3)")
    compare.add_argument("--baseline", help="the name that paired differences are taken from")
    _add_workers(compare)

    reproduce = command("reproduce", "Reproduce an experiment of the papers. With no name: list them.")
    reproduce.add_argument("name", nargs="?", default=None, help="such as phan-table1")
    reproduce.add_argument("--list", action="store_true", help="list the experiments and their parts")
    reproduce.add_argument("--quick", action="store_true", help="a rough run of a few minutes")
    reproduce.add_argument("--part", dest="parts", nargs="+", metavar="PART", help="run only these parts")
    reproduce.add_argument("--device", help="cpu (default) or cuda")
    reproduce.add_argument("--out", type=Path, metavar="DIR", help="default runs/NAME. Repeat a command to resume")
    _add_workers(reproduce)

    predict = command("predict", "Predict for new data, with uncertainty.")
    predict.add_argument("run", type=Path, help="the folder of a run, or a checkpoint")
    predict.add_argument(
        "file", nargs="?", type=Path, default=None, help="a CSV, Parquet or .npz file, an image or a folder"
    )
    predict.add_argument("--data", type=Path, help="the same as the file argument")
    predict.add_argument("--task", help="the name of the task whose head predicts")
    predict.add_argument("--head", type=int, help="or that head's number")
    predict.add_argument("--decimal", choices=".,", metavar="MARK", help="a CSV's decimal mark, where it is unclear")
    predict.add_argument("--draws", type=int, help="posterior draws (default 100)")
    predict.add_argument("--device", help="cpu (default) or cuda")
    predict.add_argument("--out", type=Path, help="a new CSV file to write (default: standard output)")
    return top


def _add_workers(command: argparse.ArgumentParser) -> None:
    command.add_argument("--workers", type=int, help="local processes, one thread each (default 1)")
    command.add_argument("--scheduler", help="the address of a Dask scheduler to run on instead")


def _add_experiment(command: argparse.ArgumentParser, several: bool) -> None:
    add = command.add_argument_group("data").add_argument
    add("--data", help="digits (default), mnist, fashion-mnist, notmnist, eurosat-700, or the path of your own")
    add("--label", metavar="COLUMN", help="a table's target column")
    add("--ignore", nargs="+", metavar="COLUMN", help="columns that are no features")
    add("--regression", action="store_true", help="the labels are amounts")
    add("--classification", action="store_false", dest="regression", help="the labels are classes")
    add("--decimal", choices=".,", metavar="MARK", help="a CSV's decimal mark, where it is unclear")
    add("--image-size", type=int, help="the side that images from a folder are resized to")

    add = command.add_argument_group("stream").add_argument
    add("--stream", help="split (default), permuted, overlapping, disjoint, rotated or by-column")
    add("--tasks", type=int, help="how many")
    add("--classes-per-task", type=int)
    add("--column", help="a table's column that gives each row's task")
    add("--order", nargs="+", help="the classes or column values in order, or 'shuffled'")
    add("--scenario", choices=["task", "masked", "domain", "class"])
    add("--validation", type=float, metavar="FRACTION", help="of the training data to hold out")

    add = command.add_argument_group("network").add_argument
    add("--hidden", type=int, nargs="*", metavar="UNITS", help="default 256 256")
    add("--gain", type=float, help="of the starting weights")
    add("--prior-scale", type=float)

    add = command.add_argument_group("method").add_argument
    many: dict[str, Any] = {"nargs": "+"} if several else {}
    add("--method", **many, help="vcl (default), ucb, finetune, ewc, lwf, imm, bagging, joint, or file.py:Name")
    add(
        "--guide",
        **many,
        help="mixture (default), mean-field, kronecker, full-covariance, low-rank-covariance, or file.py:Name",
    )
    add("--components", type=int)
    add("--base", help="the guide of a mixture's components")
    add("--scale", help="full (default), low-rank, neural, or file.py:Name")
    add("--rank", type=int)
    add("--gate", choices=["weight", "site", "network"])
    add("--estimator", choices=["relaxed", "straight-through", "exact"])
    add("--temperature", type=_value, help="a number, or two such as 1,0.1 to anneal between")
    add("--init", choices=["jitter", "fits", "laplace"])
    add("--coreset", type=int, metavar="SIZE", help="examples to store from each task")
    add("--epochs", type=float)
    add("--batch-size", type=_value, help="a number, or 'none' for the whole task")
    add("--lr", type=float)
    add("--optimizer", choices=["adam", "sgd"])
    add("--particles", type=int)
    add("--kl-weight", type=float)
    add("--kl", choices=["bound", "sampled"])
    add(
        "--set",
        type=_setting,
        nargs="+",
        action="extend",
        metavar="NAME=VALUE",
        help="any other setting, such as merge=mean",
    )

    command.add_argument("--draws", type=int, help="posterior draws for each score (default 30)")
    command.add_argument("--device", help="cpu (default) or cuda")
    command.add_argument(
        "--out", type=Path, metavar="DIR", help="default: a folder under runs/. Repeat a command to resume"
    )


def _value(text: str) -> Any:
    if "," in text:
        return [_value(part) for part in text.split(",")]
    try:
        return float(text) if text.startswith(".") else json.loads(text.lower().replace("none", "null"))
    except ValueError:
        return text


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write {text!r} as NAME=VALUE")
    return name.replace("-", "_"), _value(value)
