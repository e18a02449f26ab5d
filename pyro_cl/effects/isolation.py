"""Keeping a piece of work apart from the process's random state and from Pyro's global state."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyro
import torch
from pyro import poutine

__all__ = ["isolated", "seeded"]


@contextmanager
def seeded(*key: int | str) -> Iterator[None]:
    """Seed torch, numpy and `random` from `key`, and put their states back afterwards."""
    seed = int(np.random.SeedSequence([zlib.crc32(str(part).encode()) for part in key]).generate_state(1)[0])
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    saved = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices):
            torch.default_generator.manual_seed(seed)
            if devices:
                torch.cuda.manual_seed_all(seed)
            random.seed(seed)
            np.random.seed(seed)
            yield
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])


@contextmanager
def isolated(*key: int | str) -> Iterator[None]:
    """`seeded`, with an empty parameter store, and hidden from any handlers outside."""
    with seeded(*key), pyro.get_param_store().scope(), poutine.block():
        yield
