import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from harness.core.errors import InputError
from harness.data.loader import Loader, data_sources
from harness.tasks.inputs import Claim
from harness.tasks.segmentation.data import claim, read
from tests.data.files import notes_of, save

MASK = np.array([[0, 1, 1, 2, 2, 255]] * 4, np.uint8)
TRUTH = [[0, 1, 1, 2, 2, -1]] * 4


def load(source, **options):
    return read(str(source) if isinstance(source, Path) else source, Loader(**options))


def truth(split, index=0):
    masks = split.truth(np.array([index]))
    assert masks.dtype == torch.int64
    return masks[0].tolist()


def folder(root, mask=MASK, image_file="images/a.jpg", mask_file="masks/a.png"):
    save(root / image_file)
    save(root / mask_file, image=mask if isinstance(mask, Image.Image) else Image.fromarray(mask))
    return root


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/a.jpg", "masks/a_mask.png"),
        ("images/val/a.jpg", "labels/val/a.png"),
        ("test/Images/city/a.jpg", "test/annotations/city/a.bmp"),
        ("images/val/a.jpg", "masks/a.png"),
    ],
)
def test_layouts(tmp_path, image, mask):
    assert claim(str(folder(tmp_path, MASK, image, mask))) == Claim.YES
    data = load(tmp_path, image_size=2)
    assert (data.info.task, data.info.shape, data.info.classes) == ("segmentation", (3, 4, 6), 3)
    assert truth(data.test) == TRUTH
    assert data.test.class_sources() == dict.fromkeys((0, 1, 2), str(tmp_path / mask))


def test_splits_and_images_without_masks(tmp_path):
    folder(tmp_path, MASK[:, ::-1], "images/train/b.jpg", "masks/train/b.png")
    with pytest.raises(InputError, match="--split-column none"):
        load(tmp_path)
    folder(tmp_path, MASK, "images/val/a.jpg", "masks/val/a.png")
    save(tmp_path / "images/test/c.jpg", tmp_path / "images/val/0.jpg")
    data = load(tmp_path, ignore_value=2)
    assert (len(data.test), truth(data.test)[0]) == (1, [0, 1, 1, -1, -1, -1])
    assert truth(data.train)[0] == [-1, -1, -1, 1, 1, 0]
    assert "no mask and are left out: 0.jpg" in notes_of(data)
    assert data.test.fingerprint != load(tmp_path).test.fingerprint


def test_palette_grey_rgb_and_16_bit_masks_give_their_ids(tmp_path):
    palette = Image.fromarray(MASK)
    palette.putpalette([*range(255, -1, -1)] * 3)
    for mask in (palette, Image.fromarray(MASK).convert("RGB")):
        assert truth(load(folder(tmp_path, mask)).test) == TRUTH
    deep = np.where(MASK == 2, 700, MASK.astype(np.uint16))
    assert truth(load(folder(tmp_path, deep)).test)[0] == [0, 1, 1, 700, 700, -1]


def test_black_and_white_masks_are_two_classes(tmp_path):
    folder(tmp_path, np.where(MASK == 1, 255, 0).astype(np.uint8))
    data = load(tmp_path)
    assert (truth(data.test)[0], data.info.classes) == ([0, 1, 1, 0, 0, 0], 2)
    assert "255 is read as class 1" in notes_of(data)
    assert truth(load(tmp_path, ignore_value=255).test)[0] == [0, -1, -1, 0, 0, 0]


@pytest.mark.parametrize(
    ("file", "text", "names"),
    [
        (
            "id2label.json",
            json.dumps({0: "void", 2: "sky", 4: "car"}),
            ("0", "1", "sky", "3", "car"),
        ),
        ("classes.json", '["Unlabeled", "road", "sky"]', ("0", "road", "sky")),
        ("classes.txt", "ignore\r\nroad\r\nsky\r\n", ("0", "road", "sky")),
        ("masks/labels.txt", "0 void\n2 sky\n255 ignore", ("0", "1", "sky")),
    ],
)
def test_names_files(tmp_path, file, text, names):
    (folder(tmp_path) / file).write_text(text)
    data = load(tmp_path)
    assert (data.info.class_names, data.labels_are_names) == (names, True)
    assert truth(data.test)[0] == [-1, 1, 1, 2, 2, -1]
    assert "are ignored" in notes_of(data)


def test_names_that_count_from_1_keep_their_ids_or_are_refused(tmp_path):
    (folder(tmp_path) / "classes.txt").write_text("1 road\n2 sky")
    assert load(tmp_path).info.class_names == ("0", "road", "sky")
    (tmp_path / "classes.txt").write_text("road\nsky")
    with pytest.raises(InputError, match=r"a\.png has the class 2.*off by one"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("mask", "file", "message"),
    [
        (MASK[:3], "a.png", r"a\.png has the shape \(3, 6\)"),
        (np.stack([MASK, MASK, 0 * MASK], 2), "a.png", r"a\.png has colours"),
        (np.stack([0 * MASK, MASK], 2), "a.png", "transparency"),
        (MASK, "a.jpg", r"a\.jpg is a JPEG"),
        (MASK, "b.png", "No mask in"),
        (MASK / np.float32(255), "a.tif", "not whole numbers"),
    ],
)
def test_bad_masks_are_refused(tmp_path, mask, file, message):
    with pytest.raises(InputError, match=message):
        load(folder(tmp_path, mask, mask_file=f"masks/{file}"))


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_a_mask_follows_its_turned_image(tmp_path, orientation):
    ids, exif = np.arange(24, dtype=np.uint8).reshape(4, 6), Image.Exif()
    exif[0x0112] = orientation
    folder(tmp_path, ids, "images/a.png")
    save(tmp_path / "images/a.png", image=Image.fromarray(ids * 10), exif=exif)
    split = load(tmp_path).test
    upright = (split.read(np.array([0]))[0, 0] * 25.5).round().to(torch.uint8).numpy()
    assert truth(split) == upright.tolist()
    save(tmp_path / "masks/a.png", image=Image.fromarray(upright))
    assert truth(load(tmp_path).test) == upright.tolist()


def test_arrays_in_every_form(tmp_path):
    x = np.random.RandomState(0).randint(0, 256, (2, 4, 6, 3), np.uint8)
    y = np.stack([MASK, MASK])
    np.savez(tmp_path / "all.npz", images=x, masks=y)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", y)
    files = [str(tmp_path / name) for name in ("y.npy", "x.npy", "all.npz")]
    items = TensorDataset(torch.tensor(x).permute(0, 3, 1, 2) / 255, torch.tensor(y)[:, None])
    negative = np.where(y == 255, -100, y.astype(int))
    dicts = [{"image": Image.fromarray(i), "mask": Image.fromarray(MASK)} for i in x]
    sources = [(x, y), (x, negative), items, DataLoader(items), dicts, str(tmp_path)]
    for source in (*sources, *data_sources(files)):
        assert claim(source) == Claim.YES
        split = load(source).test
        assert truth(split, 1) == TRUTH
        assert np.allclose(split.read(np.arange(2)).permute(0, 2, 3, 1), x / 255)


def test_lists_of_different_sizes_and_channels():
    images = [torch.rand(3, 4, 6), torch.rand(1, 2, 8)]
    split = load((images, [MASK, np.ones((2, 8))])).test
    assert (split.shape, split.sizes(np.arange(2)).tolist()) == ((3, 4, 8), [[4, 6], [2, 8]])
    assert torch.equal(split.read(np.array([1]))[0], images[1].expand(3, -1, -1))
    with pytest.raises(InputError, match=r"image 1: the mask has the shape \(4, 6\)"):
        load((images, [MASK, MASK]))


class Flipped:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        mask = torch.tensor([[0, 0, 1, 1]] * 2)
        mask = mask.flip(1) if torch.rand(1) < 0.5 else mask
        return mask[None].float(), mask


def test_random_transforms_keep_training_masks_on_their_images_and_are_refused_in_a_test():
    train = load({"test": [Flipped()[0]], "train": Flipped()}).train
    assert torch.equal(train.read(np.arange(8))[:, 0].long(), train.truth(np.arange(8)))
    with pytest.raises(InputError, match="random"):
        load(Flipped())


def test_classification_data_is_not_claimed(tmp_path):
    save(*(tmp_path / "a" / name / "1.png" for name in ("images", "masks", "hats")))
    save(*(tmp_path / "b/val" / name / "1.png" for name in ("images", "masks", "hats")))
    save(tmp_path / "c/images/1.png", tmp_path / "c/labels/2.png")
    x = np.zeros((2, 4, 4))
    with_masks = [{"image": x[0], "label": 1, "mask": x[0]}]
    folders = [str(tmp_path / name) for name in "abcd"]
    for source in (*folders, "mnist", None, (x, np.eye(2)), (x, np.ones((2, 1, 1))), with_masks):
        assert claim(source) == Claim.NO
