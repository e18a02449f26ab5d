"""An output folder that belongs to one experiment and one process at a time."""

import itertools
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from ..checkpoint import write_atomically

__all__ = ["claimed"]

_CLAIM = "experiment.json"


@contextmanager
def claimed(folder: Path, experiment: Mapping[str, Any], outputs: list[str]) -> Iterator[None]:
    """Hold `folder` for `experiment`, which will write the files named in `outputs`."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, so it cannot be the output folder.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise ValueError(f"Another process is writing to {folder}. Wait for it, or choose another folder.") from None
    with lock:
        wanted = json.loads(json.dumps(experiment))
        if (folder / _CLAIM).exists():
            _check_same(folder, wanted)
        elif taken := [name for name in outputs if (folder / name).exists()]:
            raise ValueError(f"{folder} already holds a {taken[0]} from something else. Choose another folder.")
        else:
            write_atomically(folder / _CLAIM, json.dumps(wanted, indent=1).encode())
        for leftover in folder.glob(".partial-*"):  # from a process that was killed while writing
            shutil.rmtree(leftover)
        yield


def _check_same(folder: Path, wanted: Any) -> None:
    try:
        difference = _difference(json.loads((folder / _CLAIM).read_bytes()), wanted, "")
    except ValueError:
        difference = f"{_CLAIM} cannot be read"
    if difference:
        raise ValueError(f"{folder} holds a different experiment: its {difference}. Choose another folder.")


def _difference(stored: Any, wanted: Any, path: str) -> str | None:
    """A setting that did not exist when the folder was made counts as unset."""
    if isinstance(stored, dict) and isinstance(wanted, dict):
        found = (_difference(stored.get(key), wanted.get(key), f"{path} {key}") for key in stored | wanted)
        return next(filter(None, found), None)
    if isinstance(stored, list) and isinstance(wanted, list) and any(isinstance(part, dict) for part in wanted):
        found = (_difference(old, new, path) for old, new in itertools.zip_longest(stored, wanted))
        return next(filter(None, found), None)
    if stored == wanted:
        return None
    is_short = len(f"{stored}{wanted}") < 80
    return f"{path.strip()} is {stored}, not {wanted}" if is_short else f"{path.strip()} differs"
