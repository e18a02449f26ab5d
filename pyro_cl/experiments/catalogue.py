"""The files of the experiments that ship with the package. Listing them does not import torch."""

import tomllib
from pathlib import Path
from typing import Any

__all__ = ["experiment", "listing", "names"]

_FOLDER = Path(__file__).with_name("papers")


def names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def experiment(name: str) -> dict[str, Any]:
    return tomllib.loads((_FOLDER / f"{name}.toml").read_text(encoding="utf-8"))


def listing() -> str:
    """Each experiment's name and title, and under it its parts as `--part` takes them."""
    lines, width = [], max(map(len, names())) + 2
    for name in names():
        spec = experiment(name)
        lines.append(f"{name:<{width}}{spec['title']}")
        if len(spec.get("parts", ())) > 1:
            lines.append(f"{'':<{width}}  parts: " + " ".join(f'"{part}"' for part in spec["parts"]))
    return "\n".join(lines)
