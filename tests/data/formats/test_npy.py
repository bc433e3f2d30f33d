import os
import pickle
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from harness import InputError
from harness.data.loader import Loader
from tests.data.files import LFS_POINTER, load_each, notes_of, pixels, save
from tests.support import KNOWN_COUNTS, KNOWN_DATA, KNOWN_EPS, json_counts, write_known

PIXELS = np.random.default_rng(0).integers(0, 256, (150, 3, 4, 5), np.uint8)
LABELS = np.arange(150) % 3


def write(folder=".", **arrays):
    Path(folder).mkdir(exist_ok=True)
    for name, array in arrays.items():
        np.save(f"{folder}/{name}.npy", array)


def load(line, **options):
    return load_each(line.split(), **options)


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        (PIXELS, LABELS),
        (np.ascontiguousarray(PIXELS.transpose(0, 2, 3, 1)), np.eye(3)[LABELS]),
        (np.asfortranarray(PIXELS / 255), np.array(["ant", "bee", "cat"])[LABELS]),
        (PIXELS.astype(">f4"), LABELS[:, None].astype(float)),
    ],
)
def test_a_pair_equals_the_same_arrays_in_an_npz(images, labels):
    write(x=images, y=labels)
    np.savez("x.npz", x=images, y=labels)
    (data,), same = load("x.npy y.npy"), Loader().load("x.npz")
    order = np.random.default_rng(0).permutation(150)
    np.testing.assert_allclose(data.test.read(order), PIXELS[order] / 255, atol=1e-6)
    assert data.test.labels.tolist() == LABELS.tolist()
    assert (data.info, data.test.fingerprint) == (same.info, same.test.fingerprint)


def test_files_are_paired_by_name_or_else_by_shape():
    write(fog=PIXELS, snow=255 - PIXELS, labels=LABELS, other=2 - LABELS)
    write("set", X_test=PIXELS[:6], y_test=LABELS[:6], x_train=PIXELS, y_train=LABELS)
    write("set", class_names=["ant", "bee", "cat"])
    for line, firsts in {
        "labels.npy fog.npy": [("fog", 0)],
        "fog.npy labels.npy snow.npy": [("fog", 0), ("snow", 0)],
        "fog.npy labels.npy snow.npy other.npy": [("fog", 0), ("snow", 2)],
    }.items():
        assert [(data.info.name, data.test.labels[0]) for data in load(line)] == firsts
    for line in ("set", " ".join(map(str, Path("set").iterdir()))):
        (data,) = load(line)
        assert (len(data.test), len(data.train)) == (6, 150)
        assert data.info.class_names == ("ant", "bee", "cat")
    assert Loader().load({"test": (Path("fog.npy"), "other.npy")}).test.labels[0] == 2


def test_class_folders_come_before_arrays_beside_them():
    write("set", x=PIXELS, y=LABELS)
    save("set/ant/0.png", "set/bee/0.png", image=Image.new("L", (4, 4)))
    (data,) = load("set")
    assert data.info.class_names == ("ant", "bee")
    assert "without x.npy, y.npy" in notes_of(data)


def test_bad_files_are_refused_with_their_cause(monkeypatch):
    write(x=PIXELS, y=LABELS, short=LABELS[:5], flat=PIXELS.reshape(150, -1), minus=LABELS - 1)
    write(objects=LABELS.astype(object), nan=np.where(PIXELS[-1] == PIXELS, np.nan, 0.5))
    write("unnamed", a=PIXELS, b=LABELS)
    content = Path("x.npy").read_bytes()
    files = {"cut": content[:-1], "header": content[:30], "lfs": LFS_POINTER, "empty": b""}
    for name, content in (files | {"pickle": pickle.dumps(PIXELS)}).items():
        Path(f"{name}.npy").write_bytes(content)
    Path("lfs.npz").write_bytes(LFS_POINTER)
    write(huge=np.zeros((150, 40, 40), np.uint8), wide=np.zeros((5, 40, 40)))
    monkeypatch.setattr("harness.data.formats.npy.MAX_NPY_BYTES", 200_000)
    monkeypatch.setattr("harness.data.formats.arrays.MAX_IMAGE_PIXELS", 1000)
    os.mkfifo("pipe.npy")
    for line, cause in {
        "x.npy": "x.npy y.npy",
        "x.npy short.npy": "150 images but 5 labels",
        "flat.npy y.npy": r"shape \(150, 60\)",
        "x.npy minus.npy": "-1 of image 0",
        "x.npy objects.npy": "pickled objects",
        "x.npy missing.npy": "'missing.npy' is no",
        "nan.npy y.npy": "NaN",
        "unnamed": "x_test.npy",
        "cut.npy y.npy": "cut short",
        "header.npy y.npy": "not a readable",
        "lfs.npy y.npy": "git-LFS",
        "lfs.npz": "git-LFS",
        "empty.npy y.npy": "empty",
        "pickle.npy y.npy": "not an .npy file",
        "huge.npy y.npy": "over the limit",
        "wide.npy short.npy": "1,000 pixels",
        "pipe.npy y.npy": "not a regular file",
    }.items():
        with pytest.raises(InputError, match=cause):
            load(line)


def test_a_changed_file_changes_the_hash_and_stops_a_run_that_reads_it():
    write(x=PIXELS, y=LABELS)
    (before,) = load("x.npy y.npy")
    hashed, changed = before.test.fingerprint, PIXELS.copy()
    changed[-1, -1, -1, -1] ^= 1
    write(x=changed)
    os.utime("x.npy", (0, 0))
    assert load("x.npy y.npy")[0].test.fingerprint != hashed
    with pytest.raises(InputError, match="changed during the run"):
        pixels(before.test)


def test_the_images_are_never_held_at_once(monkeypatch):
    monkeypatch.setattr("harness.data.splits.SLICE_VALUES", 2**16)
    monkeypatch.setattr("harness.data.splits.MAX_SAMPLED_VALUES", 2**16)
    write(x=np.ones((2000, 64, 64), np.float32), y=np.arange(2000) % 2)
    tracemalloc.start()
    assert load("x.npy y.npy")[0].test.fingerprint
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Path("x.npy").stat().st_size / 10


@pytest.mark.usefixtures("without_figures")
def test_a_pair_works_from_a_config_file_and_from_the_saved_one(cli):
    write_known()
    write("project", x=KNOWN_DATA[0], y=KNOWN_DATA[1])
    Path("project/run.toml").write_text('dataset = ["x.npy", "y.npy"]')
    line = f"--plugin known.py --models known --attacks fgsm --eps {KNOWN_EPS} --save-adversarial"
    assert cli(f"evaluate --config project/run.toml {line} --out first").status == 0
    assert cli("verify first").status == 0
    shutil.copy("first/config.toml", "saved.toml")
    assert cli("evaluate --config saved.toml --out second").status == 0
    assert json_counts("first") == json_counts("second") == KNOWN_COUNTS
    write("project", x=KNOWN_DATA[0][::-1])
    cli("evaluate --config saved.toml --out second").refused("images or labels differ")
