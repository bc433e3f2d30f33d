import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness import InputError
from harness.data.loading import Loader

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 1, 5, 4), np.uint8)
LABELS = np.array([0, 1, 2, 0, 1, 2])


def read(source, **options):
    split = Loader(**options).load(source).test
    return split.read(np.arange(len(split))).numpy(), split.labels.tolist()


@given(
    channels=st.sampled_from([1, 3]),
    size=st.tuples(st.integers(4, 9), st.integers(4, 9)),
    form=st.sampled_from(
        [(np.uint8, 1), (np.int64, 1), (np.float32, 1), (np.float64, 255), (np.float32, 255)]
    ),
    layout=st.sampled_from(["nchw", "nhwc", "nhw"]),
    as_tensor=st.booleans(),
)
def test_any_type_range_and_layout_gives_the_same_images(channels, size, form, layout, as_tensor):
    pixels = np.random.default_rng(0).integers(0, 256, (6, channels, *size))
    images = (pixels / form[1]).astype(form[0])
    if layout != "nchw":
        images = images[:, 0] if layout == "nhw" and channels == 1 else images.transpose(0, 2, 3, 1)
    found, _ = read((torch.tensor(images) if as_tensor else images, LABELS))
    np.testing.assert_allclose(found, pixels / 255, atol=1e-7)


def test_an_ambiguous_layout_names_the_option_that_settles_it():
    images = np.random.default_rng(0).random((6, 3, 8, 3), np.float32)
    with pytest.raises(InputError, match="--layout"):
        read((images, LABELS))
    assert np.array_equal(read((images, LABELS), layout="nhwc")[0], images.transpose(0, 3, 1, 2))


def test_rounding_errors_are_clamped():
    images, _ = read((np.array([[[-1e-6, 1 + 1e-6]]]), [0]))
    assert images.ravel().tolist() == [0, 1]


@pytest.mark.parametrize(
    "labels",
    [
        np.eye(3)[LABELS],
        LABELS[:, None],
        LABELS.astype(float),
        LABELS.astype(str),
        np.array(["ant", "bee", "cat"])[LABELS],
        np.array([b"ant", b"bee", b"cat"])[LABELS],
    ],
)
def test_any_form_of_label_gives_the_same_classes(labels):
    assert read((PIXELS, labels))[1] == LABELS.tolist()


@pytest.mark.parametrize(
    ("images", "labels", "cause"),
    [
        (PIXELS / 128 - 1, LABELS, "normalised"),
        (PIXELS / 100, LABELS, "normalised"),
        (PIXELS * np.nan, LABELS, "NaN"),
        (PIXELS.reshape(6, -1), LABELS, "N×H×W"),
        (PIXELS[:0], LABELS[:0], "at least one"),
        (PIXELS, LABELS - 1, "-1"),
        (PIXELS, LABELS + 1, "SVHN"),
        (PIXELS, LABELS + 0.5, "whole"),
        (PIXELS, LABELS[:5], "6 images but 5 labels"),
        (PIXELS, np.ones((6, 3)), "one-hot"),
    ],
)
def test_bad_arrays_are_refused(images, labels, cause):
    with pytest.raises(InputError, match=cause):
        read((images, labels))


@pytest.mark.parametrize(
    "keys", ["x_test y_test", "X_test Y_test", "images labels", "x y", "test_images test_labels"]
)
def test_npz_keys(keys):
    np.savez_compressed("data.npz", **dict(zip(keys.split(), (PIXELS, LABELS), strict=True)))
    np.testing.assert_array_equal(read("data.npz")[0], PIXELS / np.float32(255))


def test_bad_npz_files_are_refused():
    np.savez("objects.npz", x=PIXELS, y=LABELS.astype(object))
    np.savez("keys.npz", a=PIXELS)
    Path("cut.npz").write_bytes(Path("keys.npz").read_bytes()[:100])
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f8", "fortran_order": False, "shape": (10**6, 999, 999)}
    )
    with zipfile.ZipFile("huge.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
        archive.writestr("y.npy", header.getvalue())
    for name, cause in {
        "objects": "pickled",
        "keys": "x_test",
        "cut": "readable",
        "huge": "limit",
    }.items():
        with pytest.raises(InputError, match=cause):
            read(f"{name}.npz")


def test_a_torch_dataset_equals_its_arrays_and_must_be_repeatable():
    items = torch.utils.data.TensorDataset(torch.tensor(PIXELS), torch.tensor(LABELS))
    np.testing.assert_equal(read(items), read((PIXELS, LABELS)))

    class Augmented(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return torch.rand(1, 4, 4), 0

    with pytest.raises(InputError, match="random transforms"):
        read(Augmented())
