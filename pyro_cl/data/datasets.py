"""Loading a data set."""

import torch

from .builtin import NAMED
from .dataset import Dataset
from .examples import Examples

__all__ = ["Dataset", "load"]


def load(source: str, *, flat: bool = True) -> Dataset:
    """Load "digits", "mnist", "fashion-mnist" or "notmnist", with pixels from 0 to 1.

    All but "digits" are downloaded once, into `PYRO_CL_DATA` or the user's cache folder.

    Args:
        flat: whether an image is one row of numbers, or (channels, height, width) for a convolution.
    """
    if source not in NAMED:
        raise ValueError(f"Unknown data set {source!r}. Choose one of {', '.join(NAMED)}.")
    x, y, test_x, test_y = NAMED[source]()
    shape = (1, x.shape[1], x.shape[2])
    train, test = (
        Examples(torch.from_numpy(images).view(len(images), *((-1,) if flat else shape)), torch.tensor(labels).long())
        for images, labels in ((x, y), (test_x, test_y))
    )
    return Dataset(source, train, test, tuple("ABCDEFGHIJ") if source == "notmnist" else tuple(range(10)), shape)
