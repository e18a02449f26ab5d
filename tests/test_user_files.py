"""Files as people really save them give the clean file's result, or a message that names the cause."""

import numpy as np
import pandas
import pytest
import torch
from PIL import Image
from support import approx

import pyro_cl as cl
from pyro_cl.data import table_files

ROWS = [(f"{1.5 * i - 4}", f"{1000.25 + i}", ["Zürich", "Oslo"][i % 2], ["cat", "dog"][i // 5]) for i in range(10)]


def text(delimiter=",", rows=ROWS, header=("Width", "Mass", "Site", "Label"), newline="\n", cell=lambda value: value):
    return newline.join(delimiter.join(map(cell, row)) for row in [header, *rows]) + newline


def load(tmp_path, content, **options):
    (tmp_path / "data.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return cl.datasets.load(tmp_path / "data.csv", **{"label": "Label"} | options)


def assert_is_the_clean_table(data):
    assert data.train.inputs.tolist() == [[1.5 * i - 4, 1000.25 + i, i % 2] for i in range(10)]
    assert data.train.y.tolist() == (data.train.rows // 5).tolist()
    assert (data.classes, list(data.schema.categories.values())) == (("cat", "dog"), [("Zürich", "Oslo")])


def with_cell(row, column, value, rows=ROWS):
    return [[value if (i, j) == (row, column) else cell for j, cell in enumerate(r)] for i, r in enumerate(rows)]


VARIANTS = {
    "clean": text(),
    "semicolons": text(";"),
    "tabs": text("\t"),
    "decimal commas": text(";", cell=lambda value: value.replace(".", ",")),
    "quoted decimal commas": text(cell=lambda value: f'"{value.replace(".", ",")}"'),
    "thousands": text(";", cell=lambda value: value.replace(".", ",").replace("100", "1.00")),
    "byte-order mark": text().encode("utf-8-sig"),
    "utf-16": text("\t").encode("utf-16"),
    "windows-1252": text().encode("cp1252"),
    "windows line ends": text(newline="\r\n"),
    "old mac line ends": text(newline="\r"),
    "blank rows": "\n" + text(newline="\n\n") + ",,,\n",
    "title": "Pets, by label\nLabel\n,,,\n" + text(),
    "excel hint": "sep=;\n" + text(";"),
    "other case": text(header=("WIDTH", " mass ", "site", "LABEL")),
    "spaces": text(", ", cell=lambda value: value + " "),
    "trailing delimiters": text(newline=",\n"),
    "saved index": text(
        header=("", "Width", "Mass", "Site", "Label"), rows=[(str(i), *row) for i, row in enumerate(ROWS)]
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_csv_variant_gives_the_clean_result(name, tmp_path):
    assert_is_the_clean_table(load(tmp_path, VARIANTS[name]))


def test_parquet_and_frames_give_the_clean_result(tmp_path):
    frame = pandas.DataFrame(ROWS, columns=["Width", "Mass", "Site", "Label"]).astype(
        {"Width": float, "Site": "category"}
    )
    frame.to_parquet(tmp_path / "data.PARQUET")
    assert_is_the_clean_table(cl.datasets.load(frame, "label"))
    assert_is_the_clean_table(cl.datasets.load(tmp_path / "data.PARQUET", "label"))


UNCLEAR = text(";", [(str(i), f"1.{i}00", *row[2:]) for i, row in enumerate(ROWS)])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n" + text(rows=with_cell(3, 1, "")), "Line 6, column 'Mass': the cell is empty"),
        (text(rows=with_cell(0, 3, " ")), "Line 2, column 'Label': the cell is empty"),
        (text(rows=with_cell(2, 0, "n/a")), "Line 4, column 'Width': 'n/a' is not a plain number"),
        (text(rows=with_cell(2, 0, "1e999")), "Line 4, column 'Width': '1e999' is not a finite"),
        (text(";", with_cell(2, 0, "2,5")), "Line 4, column 'Width': '2,5' is not a plain number"),
        (text(rows=[(f"{i}%", *row[1:]) for i, row in enumerate(ROWS)]), "'0%' is not a plain number"),
        (UNCLEAR, "'1.000' could be a decimal, or thousands"),
        (text(rows=with_cell(1, 3, "Cat")), "'Cat' and 'cat' differ only in case"),
        (text() + "1,2,Oslo,Total\n", "'Total' has only one row"),
        (text() + "1,2,Oslo,cat,extra\n", "Line 12 .* 'extra' in a column with no name"),
        (text(header=("Width", "width", "Site", "Label")), "two columns called 'width'"),
        (text(header=("Width", "Mass", "Site", "Class")), "no header with the column 'Label'"),
        (text(rows=[]), "no rows"),
        ("", "no header"),
    ],
)
def test_a_faulty_or_ambiguous_csv_names_the_cause(content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, content)


def test_an_unclear_decimal_mark_can_be_given(tmp_path):
    assert [load(tmp_path, UNCLEAR, decimal=mark).train.inputs[2, 1] for mark in ".,"] == [1.2, 1200]


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(table_files.MOST_BYTES + 1)
    with pytest.raises(ValueError, match="limit of 2 GiB"):
        cl.datasets.load(tmp_path / "huge.csv", "label")


def test_labels_are_amounts_classes_or_a_question():
    x = np.random.randn(60, 2)
    assert cl.datasets.load((x, x[:, 0])).classes is None
    assert cl.datasets.load((x, 5.0 * (np.arange(60) % 3))).classes == (0, 5, 10)
    with pytest.raises(ValueError, match="classes or amounts"):
        cl.datasets.load((x, np.arange(60)))
    assert cl.datasets.load((x, np.arange(60)), regression=True).classes is None


def test_npz_files(tmp_path):
    x, y = np.random.randint(256, size=(10, 4, 5, 3), dtype=np.uint8), np.array(list("ababababab"))
    np.savez(tmp_path / "own.npz", X_train=x[:6], y_train=y[:6], X_test=x[6:], y_test=y[6:])
    data = cl.datasets.load(tmp_path / "own.npz", flat=False)
    assert torch.equal(data.test.x, torch.tensor(x[6:]).permute(0, 3, 1, 2) / 255)
    np.savez(tmp_path / "pickled.npz", x=x, y=np.array([{}] * 10))
    np.savez(tmp_path / "unnamed.npz", x, y)
    for name, message in [("pickled", "pickled objects"), ("unnamed", "needs x and y")]:
        with pytest.raises(ValueError, match=message):
            cl.datasets.load(tmp_path / f"{name}.npz")


def image_folder(root, messy):
    for number in range(8):
        folder = root / ["dark", "light"][number // 4]
        folder.mkdir(parents=True, exist_ok=True)
        shade, is_odd = 30 * number, messy and number % 2
        image = Image.new("L", (12, 18) if is_odd and number > 4 else (4, 6), shade)
        if is_odd:
            deep = Image.fromarray(np.full(image.size[::-1], 257 * shade, np.uint16))
            image = {1: image.convert("RGBA"), 3: image.convert("P"), 5: deep, 7: image.convert("RGB")}[number]
        image.save(folder / f"{number}.{'PNG' if is_odd else 'png'}", "png")
        for clutter in (
            (folder / ".DS_Store", folder / "Thumbs.db", folder / "._0.png", root / "README.txt") if messy else ()
        ):
            clutter.write_text("not an image")
    return root


def test_a_messy_image_folder_gives_the_clean_result(tmp_path):
    clean, messy = (cl.datasets.load(image_folder(tmp_path / str(messy), messy), flat=False) for messy in (False, True))
    assert (clean.train.inputs.shape, clean.classes) == ((8, 1, 6, 4), ("dark", "light"))
    assert torch.equal(messy.train.inputs, clean.train.inputs)
    assert clean.train.inputs[3].mean() == approx(90 / 255)


@pytest.mark.parametrize(
    ("name", "message"), [("dark/9.png", "cannot be read as an image"), ("9.png", "in no class's folder")]
)
def test_an_image_is_never_dropped_in_silence(name, message, tmp_path):
    (image_folder(tmp_path, False) / name).write_bytes(b"\x89PNG cut")
    with pytest.raises(ValueError, match=rf"9\.png.* {message}"):
        cl.datasets.load(tmp_path)


def test_scaling_sees_only_the_first_tasks_training_rows_and_predictions_come_back_in_the_users_units():
    year, x = np.repeat([2021, 2020], 200), 1e6 + np.random.randn(400)
    frame = pandas.DataFrame({"Year": year, "x": x + (year == 2021), "y": 500 + 40 * (x + (year == 2021) - 1e6)})
    stream = cl.streams.by_column(cl.datasets.load(frame, "y"), "year")
    assert ([task.name for task in stream], stream.inputs) == (["2020", "2021"], 1)
    learner = cl.Learner(cl.BayesianNet(cl.MLP([1, 1]), "gaussian"), cl.VCL(cl.Kronecker(), lr=0.05))
    learner.update(stream[0]).update(stream[1])
    assert learner.history[0]["encoding"]["features"][0].item() == approx(stream[0].train.x.mean().item(), abs=1e-6)
    assert learner.predict(pandas.DataFrame({"X": [1e6, 1e6 + 1]})).mean.tolist() == approx([500, 540], abs=1)


def test_codes_keep_their_spelling_and_words_for_missing_are_no_values(tmp_path):
    coded = [(*row[:3], ["01", "02"][i // 5]) for i, row in enumerate(ROWS)]
    assert load(tmp_path, text(rows=coded)).classes == ("01", "02")
    with pytest.raises(ValueError, match="'NA' means that the label is missing"):
        load(tmp_path, text(rows=with_cell(2, 3, "NA")))
    with pytest.raises(ValueError, match="'NA' is not a plain number"):
        load(tmp_path, text(rows=[("NA" if i else "1", *row[1:]) for i, row in enumerate(ROWS)]))
    frame = pandas.DataFrame({"zip": pandas.Categorical([10, 20] * 3, [10, 20, 30]), "y": list("aaabbb")})
    assert cl.datasets.load(frame, "y").schema.categories == {"zip": ("10", "20", "30")}
