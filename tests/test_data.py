import gzip
import io
import os
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import pyro_cl as cl
from pyro_cl.data import builtin


@pytest.fixture(scope="module")
def digits():
    return cl.datasets.load("digits")


@pytest.mark.parametrize(
    ("name", "folder", "sizes"),
    [
        ("mnist", "MNIST", (60_000, 10_000)),
        ("fashion-mnist", "FashionMNIST", (60_000, 10_000)),
        ("notmnist", "notMNIST", None),
    ],
)
def test_the_large_data_sets(name, folder, sizes):
    if not Path(os.environ.get("PYRO_CL_DATA", builtin.data_folder()), folder).exists():
        pytest.skip(f"{folder} is not in PYRO_CL_DATA")
    data = cl.datasets.load(name)
    x = torch.cat([data.train.x, data.test.x])
    assert (x.shape[1], x.min(), x.max(), len(data.classes)) == (784, 0, 1, 10)
    if sizes:
        assert (len(data.train), len(data.test)) == sizes
    else:
        assert len(x) == len({row.numpy().tobytes() for row in x}) == 18_232
    stream = cl.streams.split(data, tasks=2, classes_per_task=2)
    assert (
        cl.run(cl.BayesianNet(cl.MLP([784, 32, 2], heads=2)), cl.VCL(cl.Mixture(2), epochs=3), stream, draws=10).acc
        > 0.9
    )


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">i4").tobytes() + array.astype(np.uint8).tobytes()


@pytest.fixture
def fake_mnist(tmp_path, monkeypatch):
    monkeypatch.setenv("PYRO_CL_DATA", str(tmp_path))
    folder = tmp_path / "MNIST" / "raw"
    folder.mkdir(parents=True)
    for part in ("train", "t10k"):
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(np.arange(160).reshape(4, 8, 5))))
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(idx(np.arange(4) % 2))
    return folder


def test_idx_files_are_read_packed_or_unpacked(fake_mnist):
    data = cl.datasets.load("mnist", flat=False)
    assert torch.allclose(data.test.x, torch.arange(160).view(4, 1, 8, 5) / 255)
    assert data.train.y.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte"])
@pytest.mark.parametrize("kept", [0, 6, -1])
def test_a_cut_file_is_named(fake_mnist, name, kept):
    (fake_mnist / name).write_bytes((fake_mnist / name).read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{name} is cut short"):
        cl.datasets.load("mnist")


def test_a_missing_file_that_cannot_be_downloaded_is_named(fake_mnist, monkeypatch):
    def offline(*args, **kwargs):
        raise RuntimeError

    monkeypatch.setattr("torchvision.datasets.MNIST", offline)
    (fake_mnist / "t10k-labels-idx1-ubyte").unlink()
    with pytest.raises(OSError, match=r"t10k-labels-idx1-ubyte\.gz is missing"):
        cl.datasets.load("mnist")


def test_notmnist_checks_its_download_and_drops_duplicates_before_the_split(tmp_path, monkeypatch):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for number, shade in enumerate([0, 1, 2, 3, 0, 1, None]):
            content = io.BytesIO()
            if shade is not None:
                Image.new("L", (28, 28), shade).save(content, "png")
            member = tarfile.TarInfo(f"notMNIST_small/{'AB'[number % 2]}/{number}.png")
            member.size = content.tell()
            tar.addfile(member, io.BytesIO(content.getvalue()))
    monkeypatch.setenv("PYRO_CL_DATA", str(tmp_path))
    monkeypatch.setattr(
        "torchvision.datasets.utils.download_url",
        lambda url, root, name: Path(root, name).write_bytes(archive.getvalue()),
    )
    with pytest.raises(OSError, match="right checksum"):
        cl.datasets.load("notmnist")
    assert not list((tmp_path / "notMNIST").iterdir())
    (tmp_path / "notMNIST" / "notMNIST_small.tar.gz").write_bytes(archive.getvalue())
    data = cl.datasets.load("notmnist")
    assert (len(data.train), len(data.test), data.classes) == (2, 2, ("A", "B"))


@pytest.mark.parametrize(
    ("scenario", "head", "labels", "outputs", "scored"),
    [
        ("task", 1, [0, 1], 2, (0, 1)),
        ("domain", 0, [0, 1], 2, (0, 1)),
        ("masked", 0, [2, 3], 10, (2, 3)),
        ("class", 0, [2, 3], 10, None),
    ],
)
def test_each_scenario(digits, scenario, head, labels, outputs, scored):
    stream = cl.streams.split(digits, scenario=scenario)
    task = stream[1]
    assert (task.name, task.head, task.train.y.unique().tolist(), stream.outputs, task.scored) == (
        "2/3",
        head,
        labels,
        outputs,
        scored,
    )
    assert torch.equal(task.test.x[task.test.y == labels[1]], digits.test.x[digits.test.y == 3])


def test_class_orders_and_the_other_streams_by_class(digits):
    def names(stream):
        return [task.name for task in stream]

    assert names(cl.streams.split(digits, order=[9, 4, 0, 7])) == ["9/4", "0/7"]
    assert names(cl.streams.split(digits, 3)) == ["0/1/2", "3/4/5", "6/7/8/9"]
    assert names(cl.streams.split(digits, order="shuffled", seed=1)) != names(
        cl.streams.split(digits, order="shuffled")
    )
    assert names(cl.streams.disjoint(digits)) == ["0/1/2/3/4", "5/6/7/8/9"]
    assert names(cl.streams.overlapping(digits)) == [f"{i}/{i + 1}" for i in range(9)]


def test_validation_rows_come_out_of_the_training_rows(digits):
    task = cl.streams.permuted(digits, 1, validation=0.25)[0]
    assert len(task.validation) == round(0.25 * len(digits.train))
    assert sorted(task.train.rows.tolist() + task.validation.rows.tolist()) == digits.train.rows.tolist()


def test_permuted_tasks_share_one_copy_of_the_data(digits):
    first, second = cl.streams.permuted(digits, 2)
    assert first.train.inputs is second.train.inputs is digits.train.inputs
    assert not torch.equal(first.train.x, second.train.x)
    assert torch.equal(first.test.x.sort(1).values, digits.test.x.sort(1).values)


def test_a_rotation_by_90_degrees_is_anticlockwise(digits):
    turned = cl.streams.rotated(digits, degrees=[0, 90])[1].test.x.view(-1, 8, 8)
    assert torch.allclose(turned, digits.test.x.view(-1, 8, 8).rot90(1, (1, 2)), atol=1e-5)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda data: cl.streams.split(data, 6), "too few for 6 tasks"),
        (lambda data: cl.streams.split(data, order=[1, 1]), "distinct labels"),
        (lambda data: cl.streams.split(data, validation=1), "validation"),
        (lambda data: cl.streams.overlapping(data, 10), "at most 9"),
        (lambda data: cl.streams.permuted(data, scenario="class"), "same targets"),
        (lambda data: cl.streams.by_column(data, "year"), "no feature column 'year'"),
        (lambda data: cl.datasets.load("cifar"), "neither a file nor"),
    ],
)
def test_streams_that_make_no_sense_are_refused(digits, action, message):
    with pytest.raises(ValueError, match=message):
        action(digits)
