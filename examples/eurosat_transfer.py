"""A pretrained ResNet-18 over EuroSAT tasks (Helber et al. 2019): `python examples/eurosat_transfer.py [FOLDER]`.

FOLDER holds a folder of images for each class. The example needs the `transfer` extra, and downloads
`timm/resnet18.a1_in1k` from Hugging Face once. `pyro-cl reproduce lee-fig5` compares IMM's merges on these tasks.
"""

import argparse

import pyro_cl as cl
from pyro_cl.experiments.networks import resnet_body, with_resnet_features


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default="eurosat-700")
    parser.add_argument("--epochs", type=float, default=3)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", default="runs/eurosat")
    options = parser.parse_args()

    stream = with_resnet_features(cl.streams.split(cl.datasets.load(options.folder), tasks=2, validation=0.1))
    model = cl.BayesianNet(cl.MultiHead(resnet_body(), 512, stream.outputs, stream.heads), pretrained="body.*")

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
