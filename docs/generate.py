"""Writes the generated parts of the manual: `make docs`.

A part stands between `<!-- function argument -->` and `<!-- end -->`. Tables come from benchmarks/results, where
NAME.csv is the runs.csv of `pyro-cl reproduce NAME`, and speed.csv is from `benchmarks/speed.py --csv`.
"""

import inspect
import re
import types
from pathlib import Path

import pandas

import pyro_cl as cl
from pyro_cl.experiments import catalogue
from pyro_cl.experiments.page import png
from pyro_cl.experiments.report import summary
from pyro_cl.experiments.reproduce import sweeps_of

DOCS = Path(__file__).parent
RESULTS = DOCS.parent / "benchmarks" / "results"


def markdown(rows):
    frame = pandas.DataFrame(rows).fillna("")
    frame = frame.loc[:, (frame != "").any()]
    lines = [frame.columns, ["---"] * frame.shape[1], *frame.to_numpy()]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def percent(row, name, sign=""):
    return "" if pandas.isna(row[name]) else f"{100 * row[name]:{sign}.2f} ± {100 * row[f'{name}_ci']:.2f}"


def number(value, form):
    return "" if pandas.isna(value) else format(value, form)


def parts(name):
    """Each part's name, sweep, runs and methods."""
    runs = pandas.read_csv(RESULTS / f"{name}.csv")
    for part, sweep in sweeps_of(catalogue.experiment(name)).items():
        own = runs[runs["part"] == part]
        yield part, sweep, own, list(dict.fromkeys(own["method"]))


def scores(name):
    rows, every = [], list(parts(name))
    for part, sweep, runs, methods in every:
        for place, (method, row) in enumerate(summary(runs, methods).iterrows()):
            cells = {"Part": part if not place and len(every) > 1 else "", "Method": method}
            cells |= {"Published": sweep.get("published", {}).get(method, ""), "ACC": percent(row, "acc")}
            cells |= {"BWT": number(100 * row["bwt"], ".1f"), "NLL": number(row["nll"], ".3f")}
            cells |= {"ECE": number(row["calibration_error"], ".3f"), "Numbers": number(row["parameters"], ",.0f")}
            rows.append(cells | {"Seconds": number(runs[runs["method"] == method]["seconds"].median(), ".0f")})
    return markdown(rows)


def side_by_side(name):
    """A column for each part."""
    columns = {}
    for part, _, runs, methods in parts(name):
        columns[part] = {
            method: f"{percent(row, 'acc')} ({row['seconds']:.0f} s)"
            for method, row in summary(runs, methods).iterrows()
        }
    return markdown(pandas.DataFrame(columns).rename_axis("Method").reset_index())


def differences(name):
    rows = []
    for part, sweep, runs, methods in parts(name):
        gaps = {base: summary(runs, methods, baseline=base) for base in sweep["versus"]}
        for place, (method, row) in enumerate(summary(runs, methods).iterrows()):
            cells = {"Part": "" if place else part, "Guide": method, "ACC": percent(row, "acc")}
            own = {base: gap.loc[method] for base, gap in gaps.items() if method in gap.index}
            rows.append(
                cells | {f"Minus the {base}": percent(own[base], "acc", "+") if base in own else "" for base in gaps}
            )
    return markdown(rows)


def fits(name):
    return markdown(pandas.read_csv(RESULTS / f"{name}.csv").round(3))


def ratios(name):
    """A column for each network. A ratio that misses its target is in bold."""
    table = pandas.read_csv(RESULTS / f"{name}.csv")
    is_peer = table["against"].isin(["bayesian-torch", "blitz", "TyXe", "stock Pyro"])
    table = table.assign(against=table["against"].mask(is_peer, "the fastest peer"))
    rows = {}
    for row in table[table["part"] != "jobs"].itertuples():
        cells = rows.setdefault(
            (row.work, row.against), {"Work": row.work, "Against": row.against, "Target": row.target}
        )
        cells[row.part] = f"{row.ratio:.2f}" if row.met else f"**{row.ratio:.2f}**"
    return markdown(list(rows.values()))


def jobs(name):
    table = pandas.read_csv(RESULTS / f"{name}.csv").query("part == 'jobs'")
    return markdown(table[["work", "against", "their ms", "our ms", "target", "ratio"]].rename(columns=str.capitalize))


def described(name, thing, depth):
    """A heading, the signature and the docstring, with its lists of arguments as Markdown lists."""
    text = thing.__doc__ if isinstance(thing, type) else inspect.getdoc(thing)
    prose, _, example = inspect.cleandoc(text or "").partition(">>> ")
    prose = re.sub(r"(?m)^(Args|Attributes):$", r"\1:\n", prose)
    prose = re.sub(r"(?m)^    (\w[\w, ]*): ", r"- `\1`: ", prose)
    prose = re.sub(r"(?m)^ {8}", "  ", prose).strip()
    example = f"```pycon\n>>> {example}\n```" if example else ""
    return "\n\n".join(filter(None, [f"{'#' * depth} {name}", signature(name, thing), prose, example]))


def signature(name, thing):
    if not callable(thing):
        return ""

    def shown(parameter):
        is_plain = (
            isinstance(parameter.default, str | int | float | tuple | None) or parameter.default is parameter.empty
        )
        return parameter.replace(annotation=parameter.empty, default=parameter.default if is_plain else ...)

    own = [shown(p) for p in inspect.signature(thing).parameters.values() if p.name not in ("self", "cls")]
    return f"`{name}{str(inspect.Signature(own)).replace('Ellipsis', '...')}`"


def api(_):
    from pyro_cl.models.prediction import ClassPrediction, ValuePrediction

    things = {f"cl.{name}": getattr(cl, name) for name in sorted(cl.__all__, key=str.lower)}
    sections = []
    for name, thing in (things | {kind.__name__: kind for kind in (ClassPrediction, ValuePrediction)}).items():
        sections.append(described(name, thing, 2))
        if isinstance(thing, types.ModuleType):
            members = {key: getattr(thing, key) for key in thing.__all__ if is_ours(getattr(thing, key))}
        elif isinstance(thing, type) and (thing in (cl.Method, cl.PointMethod) or not issubclass(thing, cl.Method)):
            members = {key: getattr(thing, key) for key in vars(thing) if not key.startswith("_")}
            members = {key: getattr(member, "fget", member) for key, member in members.items()}
            members = {key: member for key, member in members.items() if is_ours(member) and member.__doc__}
        else:
            members = {}
        sections += [described(f"{name}.{key}", member, 3) for key, member in members.items()]
    return "\n\n".join(sections)


def is_ours(thing):
    return (inspect.isroutine(thing) or isinstance(thing, type)) and thing.__module__.startswith("pyro_cl")


def pages():
    """What each page should hold."""
    functions = {f.__name__: f for f in (scores, side_by_side, differences, fits, ratios, jobs, api)}

    def filled(match):
        return f"<!-- {match[1]} {match[2]} -->\n{functions[match[1]](match[2])}\n<!-- end -->"

    pattern = re.compile(r"<!-- (\w+) (\S+) -->.*?<!-- end -->", re.DOTALL)
    return {path: pattern.sub(filled, path.read_text(encoding="utf-8")) for path in DOCS.glob("*.md")}


def leaderboard(ax):
    _, _, runs, methods = next(parts("leaderboard"))
    table = 100 * summary(runs, methods).sort_values("acc")
    colours = ["grey" if name in ("fine-tuning", "joint") else "C0" for name in table.index]
    ax.bar_label(ax.barh(table.index, table["acc"], color=colours), fmt="%.1f", padding=3, fontsize="small")
    ax.set(xlim=(0, 105), xlabel="final accuracy on five permuted MNIST tasks, %")
    ax.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
    (DOCS / "leaderboard.png").write_bytes(png(leaderboard, (6.4, 3.8)))
