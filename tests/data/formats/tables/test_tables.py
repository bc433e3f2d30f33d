import io
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms.functional import to_tensor

import harness
from harness import Framing, InputError
from harness.data.loader import Loader
from tests.data.files import LFS_POINTER, load_each, notes_of, pixels, save
from tests.support import KNOWN_COUNTS, KNOWN_DATA, KNOWN_EPS, counts, known_model

NAMES = ("cat", "ant", "bee")
PIXELS = np.random.default_rng(0).integers(0, 256, (12, 4, 5, 3), np.uint8)
EXPECTED = PIXELS.transpose(0, 3, 1, 2) / np.float32(255)
LABELS = [0, 1, 2] * 4
WATCHED_POOL = pa.proxy_memory_pool(pa.default_memory_pool())  # The pool must outlive its buffers.


def png(array):
    content = io.BytesIO()
    Image.fromarray(array).save(content, "png")
    return content.getvalue()


PNGS = [*map(png, PIXELS)]


def dataset(images=PNGS, labels=LABELS, names=NAMES, feature=None):
    features = {"img": feature or datasets.Image(), "label": datasets.ClassLabel(names=[*names])}
    return datasets.Dataset.from_dict({"img": images, "label": labels}, datasets.Features(features))


def parquet(path="data.parquet", **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns or {"image": PNGS, "label": LABELS}), path, row_group_size=5)
    return path


def as_saved(rows):
    rows.save_to_disk("saved", num_shards=3)
    return "saved"


def as_shards(rows):
    Path("repo/data").mkdir(parents=True)
    for index in range(2):
        rows.shard(2, index).to_parquet(
            f"repo/data/test-0000{index}-of-00002.parquet", batch_size=4
        )
    return "repo"


def refused(source, cause, **options):
    with pytest.raises(InputError, match=cause):
        Loader(**options).load(source)


FORMS = pytest.mark.parametrize("form", [lambda rows: rows, as_saved, as_shards])


@FORMS
def test_mixed_images_equal_the_same_files_in_class_folders(form):
    upright = Image.Exif()
    upright[0x0112] = 6
    for index, mode in enumerate(("L", "P", "RGBA", "CMYK", "I;16", "RGB")):
        image = Image.fromarray(PIXELS[index]).resize((9 + index, 20 - index))
        deep = Image.fromarray(np.asarray(image, np.uint16)[..., 0] * 257)
        path = f"files/{'ab'[index // 3]}/{index}.{'jpg' if mode in ('CMYK', 'RGB') else 'png'}"
        save(path, image=deep if mode == "I;16" else image.convert(mode), exif=upright)
    paths = sorted(Path("files").glob("*/*"))
    rows = dataset([path.read_bytes() for path in paths], [0, 0, 0, 1, 1, 1], "ab")
    ours, theirs = (Loader().load(source).test for source in (form(rows), "files"))
    framing = Framing((6, 6), resize=8)
    np.testing.assert_array_equal(pixels(ours), pixels(theirs))
    np.testing.assert_array_equal(pixels(ours.framed(framing)), pixels(theirs.framed(framing)))
    assert ours.fingerprint == theirs.fingerprint


@FORMS
@pytest.mark.parametrize(
    ("images", "feature"),
    [(PNGS, None), (PIXELS, datasets.Array3D((4, 5, 3), "uint8"))],
    ids=["encoded", "arrays"],
)
def test_rows_are_read_in_any_order_with_their_class_names(form, images, feature):
    data = Loader().load(form(dataset(images, feature=feature)))
    order = np.array([11, 0, 3, 4, 5, 6, 7, 3])
    np.testing.assert_array_equal(data.test.read(order), EXPECTED[order])
    assert (data.test.labels.tolist(), data.info.class_names) == (LABELS, NAMES)


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows.select([7, 2, 3]),
        lambda rows: rows.shuffle(0).filter(lambda row: row["label"] != 1).with_format("torch"),
        lambda rows: rows.cast_column("img", datasets.Image(decode=False)).select([4, 9]),
    ],
)
def test_a_changed_dataset_gives_the_rows_that_it_shows(change):
    rows = change(dataset().add_column("id", range(12)))
    shown, before = [int(row["id"]) for row in rows], rows.format
    split = Loader().load(rows).test
    np.testing.assert_array_equal(pixels(split), EXPECTED[shown])
    assert (split.labels.tolist(), rows.format) == ([LABELS[index] for index in shown], before)
    split = Loader().load(DataLoader(rows, sampler=[1])).test
    np.testing.assert_array_equal(pixels(split), EXPECTED[shown[1:2]])


@pytest.mark.slow
def test_a_transform_is_applied_and_names_stay_only_with_their_labels():
    def inverted(batch):
        return batch | {"pixel_values": [1 - to_tensor(image) for image in batch["img"]]}

    data = Loader().load({"test": dataset().with_transform(inverted), "train": dataset()})
    np.testing.assert_allclose(pixels(data.test), 1 - EXPECTED, atol=1e-6)
    assert data.info.class_names == NAMES
    rows = dataset().with_transform(lambda b: b | {"labels": [2 - y for y in b["label"]]})
    data = Loader().load(rows)
    assert (data.test.labels[0], data.info.class_names) == (2, ("0", "1", "2"))
    noisy = dataset().with_transform(lambda b: b | {"img": torch.rand(len(b["img"]), 1, 4, 4)})
    refused(noisy, "random transforms")


def test_splits_are_found_by_name():
    rows = dataset()
    parts = {"train": rows, "validation": rows.select(range(3)), "extra": rows.select(range(4))}
    datasets.DatasetDict(parts).save_to_disk("saved")
    for name, part in parts.items():
        part.to_parquet(f"hub/plain_text/{name}-00000-of-00001-4f2a.parquet")
        part.to_parquet(f"converted/default/{name}/0000.parquet")
        part.to_parquet(f"flat/cifar_10_{name}.parquet")
    save("hub/assets/logo.png")
    for source in (datasets.DatasetDict(parts), "saved", "hub", "converted", "flat"):
        data = Loader().load(source)
        assert (len(data.test), len(data.train)) == (3, 12)
        assert "extra" in notes_of(data)
    refused(datasets.DatasetDict(train=rows), "named as training data")
    refused({"test": rows, "train": dataset(names=NAMES[::-1])}, "name their classes differently")
    refused(rows.to_iterable_dataset(), "streaming=True")
    refused(DataLoader(rows.to_iterable_dataset()), "streaming=True")
    refused(rows.select([]), "empty")
    parquet("hub/other/test.parquet")
    refused("hub", "several folders")


def test_shards_that_are_passed_together_are_one_data_set_and_a_folder_needs_all():
    paths = [parquet(f"data/test-0000{index}-of-00003.parquet") for index in range(2)]
    refused("data", "not one full set of 3")
    with pytest.raises(InputError, match="not one full set of 3"):
        load_each(paths)
    (data,) = load_each(paths, split_column="none")
    assert (data.info.name, len(data.test)) == ("test", 24)


def test_a_pattern_must_match_all_numbered_shards():
    paths = [parquet(f"test/000{index}.parquet") for index in range(3)]
    (data,) = load_each(paths)
    assert len(data.test) == 36
    with pytest.raises(InputError, match=r"lack 0002\.parquet"):
        load_each(paths[:2])
    Path(paths[1]).unlink()
    refused("test", "lack number 1")
    assert len(load_each([parquet("fog_1.parquet"), parquet("fog_2.parquet")])) == 2


def test_a_pattern_that_matches_the_training_shards_too_does_not_score_them():
    train = parquet("data/train-00000-of-00001.parquet")
    test = parquet("data/test-00000-of-00001.parquet", image=PNGS[:3], label=LABELS[:3])
    (data,) = load_each([test, train])
    assert (len(data.test), len(data.train)) == (3, 12)


def test_columns_are_found_by_name_and_type_or_else_asked_for():
    def labels(wanted=None, **columns):
        data = Loader(label_column=wanted).load(parquet(**columns))
        return data.test.labels.tolist(), notes_of(data)

    fine, coarse = LABELS, [0, 1] * 6
    found, note = labels(img=PNGS, coarse_label=coarse, fine_label=fine)
    assert found == fine
    assert "not from 'coarse_label'" in note
    assert labels("coarse_label", img=PNGS, coarse_label=coarse, fine_label=fine) == (coarse, "")
    words = pa.array(["b", "a"] * 6).dictionary_encode()
    assert labels(photo=PNGS, id=range(12), species=words)[0] == [1, 0] * 6
    assert labels(image=PIXELS.tolist(), labels=np.eye(3)[fine].tolist()) == (fine, "")
    refused(parquet(image=PNGS, a=fine, b=coarse), "--label-column")
    refused(parquet(), "no column 'kind'", label_column="kind")
    refused(parquet(left=PNGS, right=PNGS, label=fine), "several columns of images")
    refused(parquet(text=["x"] * 12, label=fine), "no column of images")
    refused(parquet(image=[[[0.5]], [[0.5, 0.5]]], label=[0, 1]), "differ in size")
    refused(parquet(image=PNGS, label=[1, 2, 3] * 4), "ClassLabel")
    refused(parquet(image=PNGS, label=[0, None] * 6), "no label in 6 of 12 rows")
    refused(dataset(labels=[-1] * 12), "unlabelled.*such as validation")
    several = dataset().map(lambda row: {"tags": [0, 1]})
    several = several.cast_column("tags", datasets.List(datasets.ClassLabel(names=["a", "b"])))
    refused(several, "not one class for each image", label_column="tags")


def test_numbered_class_names_count_as_those_of_an_image_folder_object():
    rows = dataset(names=("1", "10", "2"))
    assert Loader().load(rows).test.labels.tolist() == LABELS
    assert Loader(class_order="number").load(rows).test.labels.tolist() == [1, 10, 2] * 4


def test_paths_are_read_and_their_files_are_hashed():
    paths = [f"images/{index}.png" for index in range(12)]
    for path, image in zip(paths, PIXELS, strict=True):
        save(f"repo/{path}", image=Image.fromarray(image))
    parquet("repo/test.parquet", file=paths, label=LABELS)
    for source in ("repo", dataset([f"repo/{path}" for path in paths])):
        np.testing.assert_array_equal(pixels(Loader().load(source).test), EXPECTED)
    before = Loader().load("repo").test.fingerprint
    save("repo/images/11.png", image=Image.fromarray(PIXELS[0]))
    assert Loader().load("repo").test.fingerprint != before
    Path("repo/images/11.png").write_bytes(LFS_POINTER)
    refused("repo", "row 11 .*git-LFS")
    Path("repo/images/11.png").unlink()
    refused("repo", "no file 'images/11.png'")


def test_an_address_is_not_fetched():
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/0.png"
        rows = dataset([address] * 12)
        try:
            for source in (rows, rows.with_transform(dict), parquet(image=[address], label=[0])):
                refused(source, "nothing is fetched")
        finally:
            server.shutdown()
    assert not asked


def test_broken_files_are_refused_with_their_cause(monkeypatch):
    good = Path(parquet()).read_bytes()
    for content, cause in {
        good[:-20]: "cut short",
        good[:4] + b"\xff" * 60 + good[64:]: "not a readable Parquet",
        LFS_POINTER: "git-LFS",
        b"<!DOCTYPE html>": "web page",
        b"path,label": "not a Parquet file",
    }.items():
        Path("bad.parquet").write_bytes(content)
        refused("bad.parquet", cause)
    postscript = b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 5 4\n%%EndComments\nshowpage\n"
    for content, cause in {
        PNGS[1][:60]: "truncated",
        None: "no image",
        postscript: "PostScript",
    }.items():
        refused(parquet(image=[PNGS[0], content], label=[0, 1]), f"(?=.*row 1 of).*{cause}")
    shard = Path(as_saved(dataset()), "data-00001-of-00003.arrow")
    for content, cause in {shard.read_bytes()[:-8]: "cut short", LFS_POINTER: "git-LFS"}.items():
        shard.write_bytes(content)
        refused("saved", cause)
    shard.unlink()
    refused("saved", "00001-of-00003.arrow is missing")
    Path("saved/state.json").write_text(json.dumps({"_data_files": [{"filename": "../x.arrow"}]}))
    refused("saved", "its own folder")
    monkeypatch.setattr("harness.data.formats.tables.table.MAX_IMAGES", 11)
    refused(parquet(), "12 rows, over the limit")
    monkeypatch.setattr("harness.data.formats.tables.parquet.MAX_ROW_BYTES", 10)
    refused(parquet(), "Shrink its images")


def test_one_large_row_group_is_never_held_at_once(monkeypatch):
    monkeypatch.setattr("harness.data.formats.tables.parquet.BATCH_BYTES", 2**18)
    image = png(np.random.default_rng(0).integers(0, 256, (128, 128), np.uint8))
    table = pa.table({"image": [image] * 500, "label": [0, 1] * 250})
    pq.write_table(
        table, "large.parquet", use_dictionary=False, compression=None, write_batch_size=8
    )
    usual = pa.default_memory_pool()
    pa.set_memory_pool(WATCHED_POOL)
    try:
        assert len(Loader(image_size=4).load("large.parquet").test) == 500
    finally:
        pa.set_memory_pool(usual)
    assert 0 < WATCHED_POOL.max_memory() < table.nbytes / 2


def test_cells_that_are_stored_once_count_at_their_unpacked_size(monkeypatch):
    monkeypatch.setattr("harness.data.formats.tables.parquet.MAX_REPEATED_BYTES", 2**16)
    for columns in (
        {"image": [PNGS[0], *[PNGS[0] + bytes(2**16)] * 63], "label": [0, 1] * 32},
        {"image": PNGS[:1] * 64, "label": ["a" * 2**16, "b"] * 32},
    ):
        pq.write_table(pa.table(columns), "data.parquet")
        refused("data.parquet", "repeats large cells")
    monkeypatch.setattr("harness.data.formats.tables.parquet.MAX_ROW_BYTES", 2**12)
    refused(parquet(image=np.zeros((2, 99, 99), int).tolist(), label=[0, 1]), "Shrink its images")


@pytest.mark.usefixtures("without_figures")
def test_evaluate_gives_the_known_answers():
    rows = datasets.Dataset.from_dict({"image": KNOWN_DATA[0], "label": KNOWN_DATA[1]})
    options = {"attacks": "fgsm", "eps": KNOWN_EPS.split(), "quiet": True}
    for index, source in enumerate((rows, as_shards(rows))):
        results = harness.evaluate(known_model(), source, out=f"run{index}", **options)
        assert counts(results) == KNOWN_COUNTS
    with pytest.raises(InputError, match="under 'test' and 'train'"):
        harness.evaluate(known_model(), [rows, rows], **options)
