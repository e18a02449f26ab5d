"""What each command does. Each takes the parsed options and returns the exit status."""

import contextlib
import json
import sys
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..checkpoint import write_atomically
from ..experiments import run as single
from ..experiments.specs import (
    DATA_KEYS,
    MODEL_KEYS,
    STREAM_KEYS,
    build_method,
    build_model,
    settings_of,
    stream_builder,
)

__all__ = ["compare", "predict", "reproduce", "run"]


def run(options: dict[str, Any]) -> int:
    from ..experiments.page import png

    out = _folder("run", options)
    how: dict[str, Any] = {"seed": 0} | _take(options, ["seed", "score_on", "draws", "device"])
    stream_spec, model_spec, method_spec = _specs(options)
    method = build_method(method_spec)
    stream = stream_builder(({"validation": 0.1} if how.get("score_on") == "validation" else {}) | stream_spec)(
        how["seed"]
    )
    result = single.run(build_model(model_spec, stream), method, stream, out=out, progress=True, **how)
    write_atomically(out / single.PLOT, png(result.plot))
    print(f"{result.scenario}: {'R²' if result.bins is None else 'accuracy'} on each task")
    print(result.table().to_string(float_format="{:.4f}".format), end="\n\n")
    print("   ".join(f"{name} {value:.4f}" for name, value in result.metrics().items()))
    print(f"Took {result.seconds:.1f} s. Wrote {out / single.RESULT} and {out / single.PLOT}.")
    return 0


def compare(options: dict[str, Any]) -> int:
    from ..experiments.sweep import build_sweep, read_sweep

    path = options.pop("sweep")
    sweep = read_sweep(path) if path else {}
    with _cluster(options) as where:
        out = _folder("compare", options, sweep)
        how = _take(options, ["seeds", "baseline", "draws", "device"])
        if path and options:
            raise ValueError(f"A sweep file describes the whole experiment, so put {min(options)} in it.")
        built = build_sweep({"seeds": 3} | (sweep if path else _sweep_of(options)))
        report = built.run(out=out, progress=True, **how, **where)
    print(report, f"Wrote {out / 'report.html'}.", sep="\n\n")
    return int(len(report.failures) > 0)


def reproduce(options: dict[str, Any]) -> int:
    from ..experiments import reproduce as shipped

    name = options.pop("name")
    out = options.pop("out", Path("runs", name + ("-quick" if "quick" in options else "")))
    with _cluster(options) as where:
        reproduction = shipped.reproduce(name, out, progress=True, **options, **where)
    print(reproduction, f"Wrote {out / 'report.html'}.", sep="\n\n")
    return int(reproduction.failures > 0)


def predict(options: dict[str, Any]) -> int:
    from ..experiments.spreadsheet import csv_bytes
    from .prediction_table import prediction_table

    source, out = options.pop("file") or options.pop("data", None), options.pop("out", None)
    if source is None or "data" in options:
        raise ValueError("Give one file to predict for: pyro-cl predict RUN FILE.")
    if out and out.exists():
        raise ValueError(f"{out} exists already. Choose another name, or delete it.")
    content = csv_bytes(prediction_table(options.pop("run"), source, **options))
    if out:
        write_atomically(out, content)
    else:
        sys.stdout.write(content.decode())
    return 0


def _take(options: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: options.pop(key) for key in keys if key in options}


def _specs(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The options of the stream, the model and the method."""
    if options.get("order") == ["shuffled"]:
        options["order"] = "shuffled"
    options |= dict(options.pop("set", []))
    return _take(options, DATA_KEYS + STREAM_KEYS), _take(options, MODEL_KEYS), options


def _sweep_of(options: dict[str, Any]) -> dict[str, Any]:
    """Each method with each guide. A setting goes to those that have it, and at least one must."""
    stream, model, shared = _specs(options)
    is_demo = "method" not in shared and "guide" not in shared
    guides = shared.pop("guide", ["mean-field", "mixture"] if is_demo else ["mixture"])
    methods, used = {}, set()
    for name in shared.pop("method", ["finetune", "vcl"] if is_demo else ["vcl"]):
        variants = {f"{name} {guide}": {"method": name, "guide": guide} for guide in guides}
        for label, spec in (
            variants.items() if "guide" in settings_of({"method": name} | shared) else [(name, {"method": name})]
        ):
            known = settings_of(spec | shared)
            methods[label] = spec | {key: value for key, value in shared.items() if key in known}
            used |= known
    if unused := shared.keys() - used:
        raise ValueError(f"{min(unused)} is no setting of any of these methods.")
    return {"stream": stream, "model": model, "methods": methods}


def _folder(command: str, options: dict[str, Any], extra: Any = None) -> Path:
    """`--out`, or a folder that the same command would get again."""
    if "out" in options:
        return options.pop("out")
    return Path(
        "runs", f"{command}-{zlib.crc32(json.dumps([options, extra], sort_keys=True, default=str).encode()):08x}"
    )


@contextlib.contextmanager
def _cluster(options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    where = _take(options, ["workers", "scheduler"])
    if "scheduler" not in where:
        yield where
        return
    try:
        from distributed import Client
    except ImportError:
        raise ValueError("--scheduler needs Dask. Install this package with its 'dask' extra.") from None
    with Client(where["scheduler"]) as client:
        yield {"client": client}
