"""The networks that a sweep file can name."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..data.examples import Examples
from ..data.stream import Stream
from ..models.mlp import MultiHead

__all__ = ["convnet", "resnet_body", "with_resnet_features"]

_RESNET = "hf_hub:timm/resnet18.a1_in1k"


def convnet(stream: Stream, channels: Sequence[int]) -> MultiHead:
    """3x3 convolutions that each halve the image, and then the heads."""
    shape = _image_shape(stream)
    layers: list[nn.Module] = [nn.Flatten(), nn.Unflatten(1, shape)]
    for inputs, outputs in zip([shape[0], *channels], channels, strict=False):
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.ReLU()]
    body = nn.Sequential(*layers, nn.Flatten())
    assert stream.outputs is not None
    return MultiHead(body, body(torch.zeros(1, *shape)).numel(), stream.outputs, stream.heads)


def resnet_body() -> nn.Module:
    """The upper half of a ResNet-18 that was trained on ImageNet. It gives 512 features."""
    resnet = _resnet()
    return nn.Sequential(resnet.layer3, resnet.layer4, resnet.global_pool)


def with_resnet_features(stream: Stream) -> Stream:
    """`stream` after that ResNet's lower half, which is frozen and so need not run again in every epoch."""
    resnet, shape = _resnet(), _image_shape(stream)
    stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool, resnet.layer1, resnet.layer2)
    mean, std = (torch.tensor(resnet.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))

    @torch.no_grad()
    def features(x: Tensor) -> Tensor:
        return stem((x.view(-1, *shape) - mean) / std)

    def mapped(examples: Examples | None) -> Any:
        return examples and Examples(torch.cat([features(x) for x in examples.x.split(256)]), examples.y)

    parts = "train", "validation", "test"
    tasks = [dataclasses.replace(task, **{part: mapped(getattr(task, part)) for part in parts}) for task in stream]
    return dataclasses.replace(stream, tasks=tasks)


def _resnet() -> Any:
    try:
        import timm
    except ImportError:
        raise ValueError("A pretrained ResNet needs timm. Install this package with its 'transfer' extra.") from None
    return timm.create_model(_RESNET, pretrained=True, num_classes=0).eval()


def _image_shape(stream: Stream) -> tuple[int, ...]:
    if not (shape := stream[0].schema.image_shape):
        raise ValueError("A convolutional network needs a stream of images.")
    return tuple(shape)
