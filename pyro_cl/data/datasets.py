"""Loading a data set: one that has a name, or the user's own."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..settings import check_count, check_number
from .builtin import NAMED
from .dataset import MOST_NUMBERS, Dataset, labelled
from .examples import as_tensor
from .schema import Schema

__all__ = ["Dataset", "image_batch", "load", "read_npz"]

_ARRAY_NAMES = ("x", "y"), ("x_train", "y_train", "x_test", "y_test")


def load(
    source: Any,
    label: str | None = None,
    *,
    regression: bool | None = None,
    test: float = 0.2,
    ignore: Sequence[str] = (),
    decimal: str | None = None,
    image_size: int | None = None,
    flat: bool = True,
) -> Dataset:
    """Load a data set.

    Args:
        source: "digits", "mnist", "fashion-mnist", "notmnist" or "eurosat-700". All but the first are downloaded
            once, into `PYRO_CL_DATA` or the user's cache folder. Or a DataFrame, arrays `(x, y)` or
            `(x, y, test_x, test_y)`, or the path of a CSV, Parquet or `.npz` file or of a folder of images per class.
        label, ignore: a table's target column, and columns that are no features.
        regression: whether the labels are amounts. By default fractions are, and text and a few whole numbers are not.
        test: the fraction to hold out, where the source has no test set.
        decimal: "." or ",", for a CSV whose numbers do not show which is the decimal mark.
        image_size: the side that images from a folder are resized to.
        flat: whether an image is one row of numbers, or (channels, height, width) for a convolution.
    """
    check_number("test", test, below=1)
    check_count("image_size", image_size)
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if isinstance(source, str) and source in NAMED:
        data = _from_arrays(source, NAMED[source](), False, test, scale=False)
    elif path is not None and not path.exists():
        raise ValueError(f"{source} is neither a file nor one of the data sets {', '.join(NAMED)}.")
    elif path is not None and path.is_dir():
        data = _from_folder(path, image_size, test)
    elif path is not None and path.suffix.lower() == ".npz":
        data = _from_arrays(path.name, _named_arrays(read_npz(path), path), regression, test)
    elif isinstance(source, tuple | list):
        data = _from_arrays("arrays", source, regression, test)
    else:
        return _from_table(
            path or source, label, [ignore] if isinstance(ignore, str) else ignore, decimal, regression, test
        )
    if label or ignore:
        raise ValueError(f"label and ignore name the columns of a table, and {data.name} is none.")
    if not (flat and data.schema.image_shape):
        return data
    rows = data.train.inputs.flatten(1)  # type: ignore[union-attr]
    return replace(data, train=data.train.replace(inputs=rows), test=data.test.replace(inputs=rows))


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """The arrays of an `.npz` file, by their names in lower case."""
    try:
        with zipfile.ZipFile(path) as archive:
            is_too_large = sum(member.file_size for member in archive.infolist()) > 4 * MOST_NUMBERS
        if not is_too_large:
            with np.load(path) as arrays:
                return {name.lower(): arrays[name] for name in arrays}
    except (zipfile.BadZipFile, EOFError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or holds pickled objects. Save plain arrays with numpy.savez.") from error
    raise ValueError(f"{path} unpacks to more than the limit of {4 * MOST_NUMBERS // 10**9} GB.")


def _named_arrays(arrays: Mapping[str, np.ndarray], path: Path) -> list[np.ndarray]:
    arrays = {{"x": "x_train", "y": "y_train"}.get(k, k) if "x_test" in arrays else k: v for k, v in arrays.items()}
    for names in _ARRAY_NAMES:
        if arrays.keys() >= set(names):
            return [arrays[name] for name in names]
    raise ValueError(f"{path} holds {', '.join(arrays)}. It needs x and y, or x_train, y_train, x_test and y_test.")


def image_batch(x: torch.Tensor) -> torch.Tensor:
    """Images as (count, channels, height, width). Bytes become fractions."""
    if x.dim() == 4 and x.shape[3] in (1, 3) and x.shape[1] not in (1, 3):
        x = x.permute(0, 3, 1, 2).contiguous()
    x = x[:, None] if x.dim() == 3 else x
    return x / 255 if x.dtype == torch.uint8 else x.float()


def _from_arrays(name: str, arrays: Sequence[Any], regression: bool | None, test: float, scale: bool = True) -> Dataset:
    if len(arrays) not in (2, 4):
        raise ValueError(f"Give arrays as (x, y) or (x, y, test_x, test_y), not {len(arrays)} of them.")
    inputs = [as_tensor(x, "x") for x in arrays[::2]]
    labels = [np.asarray(y.cpu() if isinstance(y, torch.Tensor) else y) for y in arrays[1::2]]
    if any(
        x.shape[:1] != y.shape[:1] or x.shape[1:] != inputs[0].shape[1:] for x, y in zip(inputs, labels, strict=True)
    ):
        shapes = ", ".join(str(tuple(np.shape(array))) for array in arrays)
        raise ValueError(f"The arrays of {name} do not fit together: their shapes are {shapes}.")
    x = torch.cat(inputs) if len(inputs) > 1 else inputs[0]
    if x.dim() in (3, 4):
        scaling = "all" if scale and x.dtype != torch.uint8 else None
        x = image_batch(x)
        schema = Schema(scaling=scaling, image_shape=tuple(x.shape[1:]))
    else:
        x, schema = x[:, None] if x.dim() == 1 else x, Schema(scaling="each")
    is_test = np.arange(len(x)) >= len(inputs[0]) if len(inputs) > 1 else test
    return labelled(name, x, np.concatenate(labels), schema, regression, is_test)


def _from_folder(folder: Path, side: int | None, test: float) -> Dataset:
    from .images import class_folders, image_files, read_images

    parts = {path.name.lower(): path for path in class_folders(folder)}
    roots = [parts["train"], parts["test"]] if parts.keys() == {"train", "test"} else [folder]
    found = [(file, path.name, root) for root in roots for path in class_folders(root) for file in image_files(path)]
    files, labels, origins = zip(*found, strict=True)
    x = read_images(list(files), (side, side) if side else None)
    is_test = np.array([root != roots[0] for root in origins]) if len(roots) > 1 else test
    return labelled(folder.name, x, labels, Schema(image_shape=tuple(x.shape[1:])), False, is_test)


def _from_table(
    source: Any, label: str | None, ignore: Sequence[str], decimal: str | None, regression: bool | None, test: float
) -> Dataset:
    import pandas

    from .table_files import read_table
    from .tables import Table

    if not isinstance(source, Path | pandas.DataFrame):
        raise ValueError(f"Cannot load a {type(source).__name__}. Pass a name, a path, a DataFrame, or arrays (x, y).")
    if label is None:
        raise ValueError("Say which column of the table holds the targets, with label= (--label).")
    table = Table(read_table(source, [label]) if isinstance(source, Path) else source, decimal)
    labels = table.labels(label, regression)
    x, schema = table.features([label, *ignore])
    return labelled(source.name if isinstance(source, Path) else "table", x, labels, schema, regression, test)
