"""A small convolutional network with a head per task."""

from torch import nn

import pyro_cl as cl


def convnet(channels: int, outputs: int, heads: int) -> cl.MultiHead:
    body = nn.Sequential(
        nn.Conv2d(channels, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
    )
    return cl.MultiHead(body, 32 * 4 * 4, outputs, heads)


if __name__ == "__main__":
    stream = cl.streams.split(cl.datasets.load("digits", flat=False), tasks=2, classes_per_task=2)
    print(cl.run(cl.BayesianNet(convnet(1, 2, heads=2)), cl.VCL(cl.Kronecker(), epochs=20), stream))
