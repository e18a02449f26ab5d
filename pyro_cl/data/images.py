"""Reading a folder of images."""

import statistics
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from .dataset import MOST_NUMBERS

__all__ = ["class_folders", "image_files", "read_images"]

_LONGEST_SIDE = 64
_CLUTTER = "thumbs.db", "desktop.ini", "__macosx", "icon\r"


def _is_visible(path: Path) -> bool:
    return not path.name.startswith(".") and path.name.lower() not in _CLUTTER


def class_folders(root: Path) -> list[Path]:
    """The folders in `root`. Notes may lie beside them, but an image there would be left out in silence."""
    entries = sorted(filter(_is_visible, root.iterdir()))
    folders = [path for path in entries if path.is_dir()]
    if not folders:
        raise ValueError(f"{root} needs a folder of images for each class, and has none.")
    for path in entries:
        if path.is_dir() and not image_files(path):
            raise ValueError(f"The class folder {path} has no images. Remove it.")
        if path.is_file() and Image.registered_extensions().get(path.suffix.lower()) in Image.OPEN:
            raise ValueError(f"{path} is in no class's folder. Move it into one, or out.")
    return folders


def image_files(folder: Path) -> list[Path]:
    """Every file below `folder` that is not hidden, in an order that no extension's case changes."""
    if folder.is_file():
        return [folder]
    entries = sorted(filter(_is_visible, folder.iterdir()), key=lambda path: (path.stem, path.suffix.lower()))
    return [file for entry in entries for file in image_files(entry)]


def read_images(files: list[Path], size: tuple[int, ...] | None = None, channels: int | None = None) -> Tensor:
    """(count, channels, height, width), from 0 to 1.

    By default the size is the most common one, shrunk to at most 64 pixels a side, and there is one
    channel unless some image has colour.
    """
    if size is None:
        width, height = statistics.mode(_open(file).size for file in files[:: max(1, len(files) // 200)])
        shrink = min(1.0, _LONGEST_SIDE / max(width, height))
        size = max(1, round(height * shrink)), max(1, round(width * shrink))
    if len(files) * 3 * size[0] * size[1] > MOST_NUMBERS:
        raise ValueError(
            f"{len(files):,} images of this size are past the limit of {MOST_NUMBERS:,} numbers. Lower image_size."
        )
    mode = "L" if channels == 1 else "RGB"
    pixels = np.stack([np.atleast_3d(np.asarray(_open(f).resize((size[1], size[0])).convert(mode))) for f in files])
    if channels is None and (pixels == pixels[..., :1]).all():
        pixels = pixels[..., :1]
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255


def _open(file: Path) -> Image.Image:
    """Upright, in 8-bit RGB, with anything transparent on white."""
    try:
        with Image.open(file) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I"):
                image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{file} cannot be read as an image ({error}). Replace it, or move it out.") from None
