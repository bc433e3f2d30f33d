from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from harness.core.errors import InputError
from harness.data.loader import Loader, data_sources
from harness.tasks.inputs import Claim
from harness.tasks.multi_label.data import claim, read
from tests.data.files import notes_of, save

X = np.random.RandomState(0).rand(4, 5, 5).astype(np.float32)
Y = [[1, 1, 0], [0, 1, 0], [1, 0, 1], [0, 0, 0]]
NAMES = ("cat", "dog", "fox")


def load(source, **options):
    return read(str(source) if isinstance(source, Path) else source, Loader(**options))


def csv(folder, header, *cells, delimiter=","):
    save(*(folder / f"{row}.png" for row in range(len(cells))))
    rows = [f"{row}.png{delimiter}{cell}" for row, cell in enumerate(cells)]
    (folder / "list.csv").write_text("\n".join([f"image{delimiter}{header}", *rows]))
    return str(folder / "list.csv")


def parquet(folder, **columns):
    save(*(folder / f"{row}.png" for row in range(4)))
    table = pa.table({"image": [f"{row}.png" for row in range(4)], **columns})
    pq.write_table(table, folder / "test.parquet")
    return str(folder / "test.parquet")


def test_arrays_in_every_form(tmp_path):
    y = np.array(Y)
    np.savez(tmp_path / "all.npz", x=X, y=y)
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", y)
    files = data_sources([str(tmp_path / name) for name in ("x.npy", "y.npy", "all.npz")])
    items = TensorDataset(torch.tensor(X), torch.tensor(Y).float())
    for source in ((X, Y), (X, y == 1), (X, 2 * y - 1), items, DataLoader(items), *files):
        assert claim(source) == Claim.YES
        data = load(source)
        assert (data.info.task, data.info.classes) == ("multi-label", 3)
        assert (data.test.labels.tolist(), data.test.labels.dtype) == (Y, np.int64)
        assert np.array_equal(data.test.read(np.arange(4))[:, 0], X)


def test_minus_one_beside_zeros_is_unknown_and_other_values_are_refused():
    assert load((X[:2], [[1, -1], [0, np.nan]])).test.labels.tolist() == [[1, -1], [0, -1]]
    with pytest.raises(InputError, match=r"test image 1: label 0 is 0\.7"):
        load((X[:2], [[1, 0], [0.7, 0.3]]))
    with pytest.raises(InputError, match="number of labels"):
        load({"test": (X, Y), "train": (X, np.eye(4))})


def test_single_labels_become_one_hot():
    data = load({"test": (X, [2, 0, 1, 0]), "train": (X, [0, 0, 1, 2])})
    assert data.test.labels.tolist() == np.eye(3)[[2, 0, 1, 0]].tolist()
    assert data.train.labels.shape == (4, 3)


def test_the_classifiers_reader_points_to_this_task(tmp_path):
    for source in ((X, Y), csv(tmp_path, "a,b", "1,1", "0,1")):
        with pytest.raises(InputError, match="--task multi-label"):
            Loader().load(source)


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("cat,dog,fox", ["1,1,0", "0,1,0", "1,0,1", "0,0,0"], Claim.YES),
        ("cat,dog,fox", ["x,x,", ",x,", "x,,x", ",,"], Claim.YES),
        ("cat,dog,fox", ["1,1,-1", "-1,1,-1", "1,-1,1", "-1,-1,-1"], Claim.YES),
        ("cat,dog,fox,age", ["1.0,TRUE,0,7", "0,1,0,8", "1,0,1,1", "0,0,0,9"], Claim.YES),
        ("cat,dog,fox", ["1.0e+00,1,0", "0.0e+00,1,0", "1.0e+00,0,1", "0,0,0"], Claim.YES),
        ("labels", ["cat;dog", "dog", '"fox, cat"', ""], Claim.YES),
        ("tags", ["cat dog", "dog", "fox cat", ""], Claim.MAYBE),
        ("labels", ["cat;dog", "dog", "fox; Cat", ""], Claim.YES),
        ("labels", ["cat|dog", "dog", "fox|cat", ""], Claim.YES),
        ("labels", ['"cat, dog"', "dog", '"fox, cat"', ""], Claim.YES),
        ("labels", ["\"['cat','dog']\"", "['dog']", "['fox' 'cat']", "[]"], Claim.YES),
    ],
)
def test_csv_lists(tmp_path, header, cells, expected):
    path = csv(tmp_path, header, *cells)
    data = load(path)
    assert (data.test.labels.tolist(), data.info.class_names) == (Y, NAMES)
    assert data.labels_are_names
    assert claim(path) == expected


def test_numbers_in_a_list_are_indices_unless_they_are_a_vector(tmp_path):
    for cells in (["0 1", "1", "2 0", ""], ["1 1 0", "0 1 0", "1 0 1", "0 0 0"]):
        data = load(csv(tmp_path, "target", *cells))
        assert (data.test.labels.tolist(), data.labels_are_names) == (Y, False)


def test_blanks_beside_zeros_are_unknown(tmp_path):
    data = load(csv(tmp_path, "a,b", "1,", "0,1"))
    assert data.test.labels.tolist() == [[1, -1], [0, 1]]
    assert "blank count as unknown" in notes_of(data)


def test_split_columns_and_the_label_train(tmp_path):
    rows = ["1,1,test", "0,1,test", "0,0,test", "0,1,train"]
    data = load(csv(tmp_path, "train,car,split", *rows))
    assert data.info.class_names == ("train", "car")
    assert (len(data.test), data.train.labels.tolist()) == (3, [[0, 1]])


def test_label_column_names_the_list(tmp_path):
    path = csv(tmp_path, "place,things", "park,a;b", "home,b")
    with pytest.raises(InputError, match="--label-column"):
        load(path)
    assert load(path, label_column="things").test.labels.tolist() == [[1, 1], [0, 1]]
    assert claim(path, Loader(label_column="place")) == Claim.NO


@pytest.mark.parametrize(
    ("header", "cells", "message"),
    [
        ("a,b", ["1,1", "0,1", "1,l", "0,0"], "line 4: the column 'b' holds 'l'"),
        ("a,b,c", ["1,1,0", "0,?,1", "1,2,0", "0,0,1"], r"line 3: the column 'b' holds '\?'"),
        ("a,b,c", ["1,1,0", "0,1"], "line 3: there are fewer cells"),
        ("labels", ["a;b", "#REF!"], "line 3: '#REF!' is no label"),
        ("labels", ["a", "a,b"], "more cells than columns"),
        ("a,a", ["1,1"], "two columns of one name"),
        ("labels", ["", ""], "No test image"),
    ],
)
def test_bad_lists_are_refused(tmp_path, header, cells, message):
    with pytest.raises(InputError, match=message):
        load(csv(tmp_path, header, *cells))


def test_parquet_tables(tmp_path):
    lists = [["cat", "dog"], ["dog"], ["fox", "cat"], []]
    for columns in ({"labels": lists}, dict(zip(NAMES, np.array(Y, bool).T, strict=True))):
        path = parquet(tmp_path, **columns)
        assert claim(path) == claim(str(tmp_path)) == Claim.YES
        data = load(path)
        assert (data.test.labels.tolist(), data.info.class_names) == (Y, NAMES)
    assert load(parquet(tmp_path, labels=Y)).test.labels.tolist() == Y


@pytest.mark.slow
def test_a_hugging_face_list_of_class_labels():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"image": X.tolist(), "labels": [[0, 1], [1], [2, 0], []]})
    rows = rows.cast_column("labels", datasets.Sequence(datasets.ClassLabel(names=[*NAMES, "yak"])))
    assert claim(rows) == Claim.YES
    data = load(rows)
    assert data.info.class_names == (*NAMES, "yak")
    assert data.test.labels[:, :3].tolist() == Y


def test_classification_data_is_not_claimed(tmp_path):
    for header, *cells in (
        ("label", "golden retriever", "labrador retriever", "tabby cat"),
        ("label", '"tench, Tinca tinca"', "maillot", '"maillot, tank suit"'),
        ("label,blurred,dark", "cat,1,1", "dog,0,1"),
        ("label", "0", "1"),
    ):
        assert claim(csv(tmp_path, header, *cells)) == Claim.NO
    table = parquet(tmp_path, label=[0, 1, 2, 1])
    for source in (table, "mnist", "missing", None, (X, [0, 1, 0, 1]), (X, np.ones((4, 1)))):
        assert claim(source) == Claim.NO
    for source in ((X, np.eye(4)), csv(tmp_path, "a,b", "1,0", "0,1")):
        assert claim(source) == Claim.MAYBE
    data = load(csv(tmp_path, "label", "golden retriever", "labrador retriever"))
    assert data.info.class_names == ("golden retriever", "labrador retriever")
