"""The data sets that have a name. Each is downloaded once."""

import contextlib
import gzip
import hashlib
import io
import math
import os
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

import numpy as np
import platformdirs

__all__ = ["NAMED", "Arrays", "data_folder"]

Arrays = tuple[np.ndarray, ...]
"""Images and labels, then any official test images and labels. Images are bytes, or fractions."""

_NOTMNIST = "notMNIST_small.tar.gz"
_NOTMNIST_SHA256 = "76b2ef7ccc56452964780569db37b279c9cbe1bf442c3b38be784752683b3cec"
_NOTMNIST_HOMES = ("http://yaroslavvb.com/upload/notMNIST/", "http://commondatastorage.googleapis.com/books1000/")


def data_folder() -> Path:
    return Path(os.environ.get("PYRO_CL_DATA") or platformdirs.user_cache_dir("pyro-cl")).expanduser()


def _damaged(path: Path) -> ValueError:
    return ValueError(f"{path} is cut short or damaged. Delete it, and it will be downloaded again.")


def _digits() -> Arrays:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return digits.images / 16, digits.target


def _idx_set(name: str) -> Arrays:
    folder = data_folder() / name / "raw"
    stems = [f"{part}-{kind}-ubyte" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
    if missing := [stem for stem in stems if not ((folder / stem).exists() or (folder / f"{stem}.gz").exists())]:
        import torchvision

        try:
            getattr(torchvision.datasets, name)(data_folder(), download=True)
        except (RuntimeError, OSError) as error:
            raise OSError(
                f"{folder / missing[0]}.gz is missing and could not be downloaded. "
                "Put it there, or point PYRO_CL_DATA at a folder that has it."
            ) from error
    return tuple(_read_idx(folder / (stem if (folder / stem).exists() else f"{stem}.gz")) for stem in stems)


def _read_idx(path: Path) -> np.ndarray:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = np.frombuffer(content, ">i4", count=content[3], offset=4).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape))
    except (EOFError, IndexError, ValueError, gzip.BadGzipFile, zlib.error):
        raise _damaged(path) from None
    if not shape or len(values) != math.prod(shape):
        raise _damaged(path)
    return values.reshape(shape)


def _notmnist() -> Arrays:
    from PIL import Image

    # Duplicates go before the split, so that none is on both sides of it. Two of the files are empty.
    letters: dict[bytes, str] = {}
    for path, content in sorted(_notmnist_files(data_folder() / "notMNIST")):
        if content and path.suffix == ".png" and not path.name.startswith("."):
            try:
                pixels = Image.open(io.BytesIO(content)).convert("L").tobytes()
            except OSError:
                raise _damaged(data_folder() / "notMNIST" / path) from None
            letters.setdefault(pixels, path.parent.name)
    images = np.frombuffer(b"".join(letters), np.uint8).reshape(-1, 28, 28)
    return images, np.array(list(letters.values()))


def _notmnist_files(folder: Path) -> Iterator[tuple[PurePosixPath, bytes]]:
    if unpacked := list(folder.glob("notMNIST_small/?/*.png")):
        yield from ((PurePosixPath(path.relative_to(folder).as_posix()), path.read_bytes()) for path in unpacked)
        return
    if not (folder / _NOTMNIST).exists():
        _download_notmnist(folder)
    try:
        with tarfile.open(fileobj=io.BytesIO(gzip.decompress((folder / _NOTMNIST).read_bytes()))) as archive:
            for member in archive:
                if file := archive.extractfile(member):
                    yield PurePosixPath(member.name), file.read()
    except (EOFError, tarfile.TarError, gzip.BadGzipFile, zlib.error):
        raise _damaged(folder / _NOTMNIST) from None


def _download_notmnist(folder: Path) -> None:
    from torchvision.datasets.utils import download_url

    folder.mkdir(parents=True, exist_ok=True)
    for home in _NOTMNIST_HOMES:
        with tempfile.TemporaryDirectory(dir=folder) as scratch, contextlib.suppress(RuntimeError, OSError):
            download_url(home + _NOTMNIST, scratch, _NOTMNIST)
            if hashlib.sha256(Path(scratch, _NOTMNIST).read_bytes()).hexdigest() == _NOTMNIST_SHA256:
                Path(scratch, _NOTMNIST).replace(folder / _NOTMNIST)
                return
    raise OSError(
        f"{folder / _NOTMNIST} is missing, and no download with the right checksum succeeded. "
        "Put it there, or point PYRO_CL_DATA at a folder that has it."
    )


def _eurosat() -> Arrays:
    """The first 700 images of each class."""
    from .images import read_images

    folders = [data_folder() / name for name in ("EuroSAT", "eurosat")]
    if not any(any(folder.glob("2750/*/*.jpg")) for folder in folders):
        _fetch_eurosat(folders[0])
    files = next(found for folder in folders if (found := sorted(folder.glob("2750/*/*_*.jpg"))))
    files = [file for file in files if int(file.stem.rpartition("_")[2]) <= 700]
    return read_images(files, None).numpy(), np.array([file.parent.name for file in files])


def _fetch_eurosat(folder: Path) -> None:
    """Unpack an archive that lies in `folder`, or else download."""
    import torchvision

    for archive in folder.glob("*.tar.gz"):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            try:
                shutil.unpack_archive(archive, scratch, filter="data")
                Path(scratch, "2750").replace(folder / "2750")
            except (EOFError, OSError, tarfile.TarError, zlib.error):
                raise _damaged(archive) from None
        return
    try:
        torchvision.datasets.EuroSAT(data_folder(), download=True)
    except (RuntimeError, OSError) as error:
        raise OSError(
            f"{folder / '2750'} is missing and could not be downloaded. "
            "Put it there, or point PYRO_CL_DATA at a folder that has it."
        ) from error


NAMED: dict[str, Callable[[], Arrays]] = {
    "digits": _digits,
    "mnist": lambda: _idx_set("MNIST"),
    "fashion-mnist": lambda: _idx_set("FashionMNIST"),
    "notmnist": _notmnist,
    "eurosat-700": _eurosat,
}
