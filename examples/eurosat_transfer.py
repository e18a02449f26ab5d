"""A pretrained ResNet-18 over EuroSAT tasks (Helber et al. 2019): `python examples/eurosat_transfer.py FOLDER`.

FOLDER holds a folder of images for each class, as the EuroSAT RGB archive unpacks. The example needs the
`transfer` extra, and downloads `timm/resnet18.a1_in1k` from Hugging Face once.
"""

import argparse
import dataclasses

import timm
import torch
from torch import nn

import pyro_cl as cl


class Normalise(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.register_buffer("mean", torch.tensor(config["mean"]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(config["std"]).view(3, 1, 1))

    def forward(self, x):
        return (x - self.mean) / self.std


def with_stem_applied(stream, stem):
    """The frozen layers give the same features in every epoch, so work them out once."""

    @torch.no_grad()
    def features(examples):
        return cl.Examples(torch.cat([stem(x) for x in examples.x.split(256)]), examples.y)

    parts = "train", "validation", "test"
    tasks = [dataclasses.replace(t, **{part: features(getattr(t, part)) for part in parts}) for t in stream]
    return dataclasses.replace(stream, tasks=tasks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=float, default=3)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", default="runs/eurosat")
    options = parser.parse_args()

    resnet = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    stem = [resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool, resnet.layer1, resnet.layer2]
    stream = cl.streams.split(cl.datasets.load(options.folder, flat=False), tasks=2, validation=0.1)
    stream = with_stem_applied(stream, nn.Sequential(Normalise(resnet.pretrained_cfg), *stem))
    body = nn.Sequential(resnet.layer3, resnet.layer4, resnet.global_pool)
    model = cl.BayesianNet(cl.MultiHead(body, 512, stream.outputs, stream.heads), pretrained="body.*")

    training = {"epochs": options.epochs, "batch_size": 64, "lr": 3e-4, "optimizer": "adam", "schedule": "cosine"}
    imm = {"distil": 1.0, "l2": 0.0, "drop": 0.0, **training}
    methods = {
        "fine-tuning": cl.Finetune(**training),
        "last layer": cl.Finetune(last_layer=True, **training),
        "LwF": cl.LwF(**training),
        "mean-IMM": cl.IMM("mean", **imm),
        "mode-IMM": cl.IMM("mode", **imm),
        "VCL": cl.VCL(cl.MeanField(), **training),
    }
    print(cl.compare(model, methods, stream, options.seeds, draws=4, out=options.out, progress=True))


if __name__ == "__main__":
    main()
