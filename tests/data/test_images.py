import struct
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from harness import InputError
from harness.data.class_mapping import map_classes
from harness.data.csv_lists import list_csv
from harness.data.loading import Loader


def save(*paths, image=None, **options):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        (image or Image.new("RGB", (6, 4), (200, 100, 50))).save(path, **options)


def test_clutter_is_ignored_and_numbers_index_classes():
    save(*(f"data/{number}/a.JPG" for number in range(12)))
    save(
        "data/__MACOSX/0/a.png", "data/.ipynb_checkpoints/a.png", "data/3/.ipynb_checkpoints/a.png"
    )
    for name in ("README.md", ".DS_Store", "3/Thumbs.db", "3/._a.JPG"):
        Path("data", name).write_text("clutter")
    data = Loader().load("data")
    assert [int(path.parent.name) for path in data.test.paths] == data.test.labels.tolist()
    assert (len(data.test), data.info.classes, data.info.shape) == (12, 12, (3, 4, 6))


@pytest.mark.parametrize("held_out", ["test", "val", "Validation"])
def test_splits_are_found_and_share_their_classes(held_out):
    save("data/train/ant/a.png", "data/train/bee/a.png", f"data/{held_out}/bee/a.png")
    data = Loader().load("data")
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([0, 1], [1])


def test_a_class_may_be_called_train():
    save("data/bus/a.png", "data/train/a.png")
    assert Loader().load("data").info.class_names == ("bus", "train")


@pytest.mark.parametrize(
    "folders", [("n01443537", "n02099601"), ("Goldfish", "golden_retriever"), ("1", "207")]
)
def test_some_imagenet_classes_map_to_the_models_own_outputs(folders):
    save(*(f"data/{folder}/a.png" for folder in folders))
    data = Loader().load("data")
    assert map_classes(data, "m", 1000, None).outputs[data.test.labels].tolist() == [1, 207]


def test_a_named_data_set_follows_a_models_own_class_order():
    data = Loader().load("digits")
    data = replace(data, info=replace(data.info, class_names=tuple("abcdefghij")))
    assert map_classes(data, "m", 10, "jihgfedcba").outputs.tolist() == [*range(9, -1, -1)]
    assert map_classes(data, "m", 10, "klmnopqrst").outputs.tolist() == [*range(10)]
    with pytest.raises(InputError, match="1000 outputs"):
        map_classes(data, "m", 1000, None)


def test_classes_that_the_model_lacks_are_refused():
    save("data/cat/a.png", "data/dog/a.png")
    data = Loader().load("data")
    assert map_classes(data, "m", 3, ["dog", "eel", "cat"]).outputs.tolist() == [2, 0]
    with pytest.raises(InputError, match="dog"):
        map_classes(data, "m", 2, ["cat", "eel"])
    with pytest.raises(InputError, match="3 outputs"):
        map_classes(data, "m", 3, None)


@pytest.mark.parametrize(
    ("image", "suffix", "seen"),
    [
        (Image.new("L", (6, 4), 51), "png", (51, 51, 51)),
        (Image.new("RGB", (6, 4), (255, 0, 51)).quantize(), "png", (255, 0, 51)),
        (Image.new("RGBA", (6, 4), (0, 0, 255, 51)), "png", (204, 204, 255)),
        (Image.new("CMYK", (6, 4), (255, 0, 0, 0)), "tif", (0, 255, 255)),
        (Image.fromarray(np.full((4, 6), 13107, np.uint16)), "png", (51, 51, 51)),
        (Image.new("RGB", (60, 90), (1, 2, 3)), "bmp", (1, 2, 3)),
    ],
)
def test_images_are_seen_as_a_viewer_shows_them(image, suffix, seen):
    save(f"data/a/x.{suffix}", image=image)
    save("data/b/x.png")
    pixels = Loader().load("data").test.read(np.arange(2))[0]
    np.testing.assert_allclose(
        255 * pixels.flatten(1).T, np.tile(seen, (pixels[0].numel(), 1)), atol=0.01
    )


def test_exif_rotation_is_applied():
    stored, exif = np.arange(24, dtype=np.uint8).reshape(4, 6), Image.Exif()
    exif[0x0112] = 6
    save("data/a/x.png", image=Image.fromarray(stored), exif=exif)
    pixels = Loader().load("data").test.read(np.arange(1))[0, 0]
    np.testing.assert_allclose(255 * pixels, np.rot90(stored, -1), atol=1e-4)


def test_broken_folders_are_refused_by_name_before_any_run_starts(cli):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
    save(
        *(f"cut/{split}/{c}/{n}.jpg" for split in ("train", "test") for c in "ab" for n in "12"),
        image=noise,
    )
    Path("cut/test/b/2.jpg").write_bytes(Path("cut/test/b/2.jpg").read_bytes()[:1500])
    cli("evaluate --models cnn --dataset cut").refused("2.jpg")
    Path("empty").mkdir()
    cli("evaluate --dataset empty").refused("empty")
    save("hollow/a/x.png")
    Path("hollow/b").mkdir()
    cli("evaluate --dataset hollow").refused("hollow/b")
    assert not Path("runs").exists()


@pytest.mark.parametrize("side", [12_500, 60_000])
def test_a_huge_image_is_refused_from_its_header(side):
    save("data/a/x.png")
    content = bytearray(Path("data/a/x.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("data/a/x.png").write_bytes(content)
    with pytest.raises(InputError, match="limit"):
        Loader().load("data")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(
    delimiter=st.sampled_from([",", ";", "\t", ", "]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    header=st.sampled_from([None, ("path", "label"), ("File Name", "CLASS"), ("image", "animal")]),
    above=st.sampled_from([[], ["My images, 2026", ""], ["sep=;"]]),
    slash=st.sampled_from("/\\"),
    quoted=st.booleans(),
    swapped=st.booleans(),
)
def test_a_csv_reads_the_same_however_it_was_saved(
    delimiter, newline, encoding, header, above, slash, quoted, swapped
):
    expected = [(Path("img/a b.png"), "café"), (Path("img/c.JPG"), "big dog")]
    save(*(path for path, _ in expected))
    rows = [header] * bool(header) + [(str(p).replace("/", slash), label) for p, label in expected]
    lines = [
        delimiter.join(f'"{c}"' if quoted else c for c in row[:: -1 if swapped else 1])
        for row in rows
    ]
    Path("list.csv").write_bytes(newline.join([*above, *lines, delimiter, ""]).encode(encoding))
    assert list_csv(Path("list.csv")) == {"test": expected}


@pytest.mark.parametrize(
    ("labels", "classes"),
    [("cat Cat cat. dog", [0, 0, 0, 1]), ("a A", [1, 0]), ("1.20E+01 2.0 ３", [12, 2, 3])],
)
def test_csv_labels_as_people_and_spreadsheets_spell_them(labels, classes):
    save("a.png")
    Path("list.csv").write_text("".join(f"a.png,{label}\n" for label in labels.split()))
    assert Loader().load("list.csv").test.labels.tolist() == classes


def test_a_csv_may_name_splits_and_carry_other_columns():
    save("a.png", "b.png")
    Path("list.csv").write_text("id,path,split,label\n7,a.png,train,1.0\n8,b.png,Test,0\n")
    data = Loader().load("list.csv")
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([1], [0])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a.png,cat\ngone.png,dog", "line 2.*gone.png"),
        ("a.png,cat\na.pn,dog", "line 2"),
        ("a.png,cat\na.png,", "line 2.*no label"),
        ("a.png,cat,3", "several columns"),
        ("nothing here", "no row"),
    ],
)
def test_a_bad_csv_names_its_line(text, cause):
    save("a.png")
    Path("list.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        Loader().load("list.csv")
