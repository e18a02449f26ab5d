"""A report as one self-contained HTML page."""

import base64
import io
import json
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

from matplotlib.figure import Figure

from . import plots
from .report import Report, readable
from .result import Result

__all__ = ["document", "image", "page", "png"]

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 78rem; margin: 2rem auto; padding: 0 1rem; }
table { border-collapse: collapse; border: 0; display: block; overflow-x: auto; font-size: 13px; }
th, td { border: 0; border-bottom: 1px solid #ddd; padding: .3rem .6rem; text-align: right; white-space: nowrap; }
tbody th, .text td, .text th { text-align: left; white-space: normal; }
img { width: 25rem; max-width: 100%; } img.wide { width: 40rem; } pre { overflow-x: auto; }
"""
_PAGE = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{title}</title><style>{style}</style></head>
<body>
<h1>{title}</h1>
{body}
</body></html>
"""


def png(draw: Callable[[Any], Any], size: tuple[float, float] = (6.4, 4.2)) -> bytes:
    """The picture that `draw` makes on an Axes, without touching pyplot's state."""
    figure, buffer = Figure(size, layout="constrained"), io.BytesIO()
    draw(figure.subplots())
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def page(report: Report) -> str:
    firsts = {name: next(iter(own.values())) for name, own in report.results.items() if own}
    parts = []
    if firsts:
        some = next(iter(firsts.values()))
        stream, unit = some.config["stream"], "R²" if some.bins is None else "accuracy"
        source = f"{stream.get('data', 'Your data')}, {stream.get('stream', 'own')} stream"
        about = f"{source} of {len(some.tasks)} tasks: {some.scenario}."
        parts += [f"<p>{escape(about)} Figures are means over seeds with 95% intervals, and acc is {unit}.</p>"]
        parts += [_table(report.table()), image(report.plot, "Mean score over the tasks so far", wide=True)]
    if len(firsts) > 1:
        parts += [f"<h2>Paired differences from {escape(report.baseline)}</h2>", _table(report.differences())]
    if report.candidates:
        parts += [
            "<h2>Settings, chosen on validation data</h2>",
            report.selection().to_html(index=False, classes="text"),
        ]
    if len(report.failures):
        parts += ["<h2>Runs that failed</h2>", report.failures.to_html(index=False, classes="text")]
    parts += [_section(name, result) for name, result in firsts.items()]
    return document("Comparison of methods", parts)


def document(title: str, parts: Sequence[str]) -> str:
    return _PAGE.format(title=escape(title), style=_STYLE, body="\n".join(parts))


def _section(name: str, result: Result) -> str:
    pictures = {"Score on each task after each task": plots.matrix, "Loss over training": plots.elbo}
    pictures |= {} if result.bins is None else {"Reliability diagram": plots.reliability}
    images = [image(lambda ax, draw=draw: draw(result, ax), text) for text, draw in pictures.items()]  # type: ignore[misc]
    settings = f"<details><summary>Settings</summary><pre>{escape(json.dumps(result.config, indent=1))}</pre></details>"
    return f"<h2>{escape(name)}, seed {result.config['seed']}</h2>{''.join(images)}{settings}"


def _table(table: Any) -> str:
    return readable(table).rename_axis(None).rename(columns=lambda name: name.replace("_", " ")).to_html()


def image(draw: Callable[[Any], Any], text: str, wide: bool = False) -> str:
    content = base64.b64encode(png(draw, (6.4, 4.2) if wide else (4.4, 3.6))).decode()
    return f'<img class="{"wide" if wide else "small"}" alt="{text}" src="data:image/png;base64,{content}">'
