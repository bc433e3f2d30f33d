import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader
from torchvision import tv_tensors

from harness.core.errors import InputError
from harness.data.limits import MAX_ANNOTATION_BYTES
from harness.data.loader import Loader
from harness.tasks.detection.data import claim, read
from harness.tasks.inputs import Claim
from tests.data.files import notes_of, save

PADDING = [0, 0, 0, 0, -1, 0]
YAML = "val: images/val\nnames: [cat, dog]\n"


def load(source, **options):
    return read(str(source) if isinstance(source, Path) else source, Loader(**options))


def truth(split, *indices):
    return split.truth(np.array(indices)).numpy().round(3).tolist()


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def picture(path, width=40, height=20, **options):
    pixels = np.random.RandomState(width).randint(0, 256, (height, width, 3), np.uint8)
    save(path, image=Image.fromarray(pixels), **options)


def yolo(root, rows="1 0.5 0.5 0.5 0.5\n", description=YAML, folder="{}/val"):
    picture(root / folder.format("images") / "a.png")
    write(root / folder.format("labels") / "a.txt", rows)
    return write(root / "data.yaml", description)


def coco(path, bbox=(10, 5, 20, 10), image=None, **annotation):
    content = {
        "images": [{"id": 7, "file_name": "a.png", "width": 40, "height": 20, **(image or {})}],
        "annotations": [{"image_id": 7, "category_id": 3, "bbox": bbox, **annotation}],
        "categories": [{"id": 3, "name": "dog"}, {"id": 1, "name": "cat"}],
    }
    return write(path, json.dumps(content))


def test_yolo_and_coco_give_the_same_images_order_and_boxes(tmp_path):
    yolo(tmp_path, "1 0.5 0.5 0.5 0.5\n0 0.1 0.1 0.5 0.2 0.3 0.9\n")
    picture(tmp_path / "images/val/b.png", 10, 30)
    picture(tmp_path / "images/val/c.png")
    write(tmp_path / "labels/val/b.txt", "0 0.5 0.5 1.02 1")
    boxes = [("a", 1, [10, 5, 20, 10]), ("b", 0, [0, 0, 10, 30]), ("a", 0, [4, 2, 16, 16])]
    content = {
        "images": [{"id": name, "file_name": f"{name}.png"} for name in "cba"],
        "annotations": [{"image_id": i, "category_id": c, "bbox": box} for i, c, box in boxes],
        "categories": [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}],
    }
    both = load(tmp_path), load(write(tmp_path / "instances.json", json.dumps(content)))
    for data in both:
        assert (data.info.task, data.info.class_names) == ("detection", ("cat", "dog"))
        assert data.labels_are_names
        assert data.test.shape == (3, 30, 40)
        assert data.test.file_names(np.arange(3)) == ["a.png", "b.png", "c.png"]
        assert data.test.sizes(np.arange(3)).tolist() == [[20, 40], [30, 10], [20, 40]]
        first = [[10, 5, 30, 15, 1, 0], [4, 2, 20, 18, 0, 0]]
        assert truth(data.test, 0, 2) == [first, [PADDING, PADDING]]
        assert truth(data.test, 1) == [[[0, 0, 10, 30, 0, 0]]]
        assert truth(data.test, 2) == [[PADDING]]
    assert both[0].test.fingerprint == both[1].test.fingerprint
    assert "1 of the 3 images" in notes_of(both[0])
    assert both[0].test.class_sources()[1].endswith("a.txt")


def test_pixels_and_statistics_are_those_of_the_whole_files(tmp_path):
    yolo(tmp_path)
    picture(tmp_path / "images/val/b.png", 10, 30)
    data = load(tmp_path, image_size=8)
    files = [np.asarray(Image.open(tmp_path / f"images/val/{n}.png")) / 255 for n in "ab"]
    assert np.allclose(data.test.read(np.array([1]))[0].permute(1, 2, 0), files[1])
    values = np.concatenate([file.reshape(-1, 3) for file in files])
    assert np.allclose([data.info.mean, data.info.std], [values.mean(0), values.std(0)], atol=1e-4)


def test_the_fingerprint_covers_pixels_and_boxes(tmp_path):
    prints = {load(yolo(tmp_path, f"0 0.5 0.5 {w} 0.5")).test.fingerprint for w in (0.2, 0.4)}
    save(tmp_path / "images/val/a.png", image=Image.new("RGB", (40, 20)))
    assert len(prints | {load(tmp_path).test.fingerprint}) == 3


def test_roboflow_layout_skips_an_unlabelled_test_split_and_defers_training(tmp_path):
    text = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 2\n"
    path = yolo(tmp_path, description=text + "names: {0: cat, 1: dog}", folder="valid/{}")
    picture(tmp_path / "test/images/t.png")
    picture(tmp_path / "train/images/r.png")
    write(tmp_path / "train/labels/r.txt", "broken")
    data = load(path)
    assert data.test.file_names(np.array([0])) == ["a.png"]
    assert data.train
    with pytest.raises(InputError, match=r"r\.txt, line 1"):
        len(data.train)
    write(tmp_path / "train/labels/r.txt", "0 0.5 0.5 1 1")
    assert truth(pickle.loads(pickle.dumps(data)).train, 0) == [[[0, 0, 40, 20, 0, 0]]]
    write(tmp_path / "test/labels/t.txt", "0 0.5 0.5 1 1")
    assert load(path).test.file_names(np.array([0])) == ["t.png"]


def test_a_list_of_images_under_a_stale_path_and_no_download(tmp_path):
    text = f"path: ../gone\ntrain: missing\nval: [val.txt]\nnc: 2\ndownload: touch {tmp_path}/ran"
    write(tmp_path / "val.txt", "./images/val/a.png\n")
    data = load(yolo(tmp_path, description=text))
    assert (len(data.test), data.train, data.labels_are_names) == (1, None, False)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0 20 10 8 8", "line 2: 20 seems to be in pixels"),
        ("0 0.9 0.5 0.5 0.5", "line 2: .* outside its image"),
        ("0 0.5 0.5 -0.2 0.5", "line 2: .* negative"),
        ("0 0.5 nan 0.2 0.5", "line 2: .* NaN"),
        ("2 0.5 0.5 0.2 0.5", "line 2: the class 2 is not among"),
        ("0.5 0.5 0.5 0.2 0.5", "line 2: the class is 0.5"),
        ("0 0.5 0.5 0.2 0.5 0.9", "line 2: .* is no box"),
        ("0 0,5 0,5 0,2 0,5", "line 2: .* is no box"),
    ],
)
def test_a_bad_row_is_refused_with_its_file_and_line(tmp_path, row, message):
    with pytest.raises(InputError, match=r"a\.txt, " + message):
        load(yolo(tmp_path, f"\n{row}"))


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ("val: [", "not valid YAML"),
        ("val: !!python/name:os.getcwd", "not valid YAML"),
        ("epochs: 3", "names no images"),
        ("val: images/val", "lists no classes"),
        ("val: elsewhere\nnc: 2", "not there"),
        ("val: images/val\nnames: [cat, no]", "class 1 has no name"),
        (YAML + "nc: 3", "'nc: 3' but 2 names"),
        ("train: images/val\nnc: 2", "only training images"),
    ],
)
def test_a_bad_description_is_refused(tmp_path, description, message):
    with pytest.raises(InputError, match=message):
        load(yolo(tmp_path, description=description))


def test_data_without_objects_or_label_files_is_refused(tmp_path):
    with pytest.raises(InputError, match="no objects"):
        load(yolo(tmp_path, ""))
    (tmp_path / "labels/val/a.txt").unlink()
    with pytest.raises(InputError, match="no image with a label file"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("file", "images"),
    [
        ("valid/_annotations.coco.json", "valid"),
        ("annotations/instances_val2017.json", "val2017"),
        ("annotations/instances_val2017.json", "images/val2017"),
        ("annotations.json", "images"),
        ("labels.json", "data"),
    ],
)
def test_coco_layouts_keep_category_ids_and_crowds(tmp_path, file, images):
    picture(tmp_path / images / "a.png")
    picture(tmp_path / "train2017/a.png", 8, 8)
    for source in (coco(tmp_path / file, iscrowd=1), tmp_path):
        assert claim(str(source)) == Claim.YES
        data = load(source)
        assert data.info.class_names == ("0", "cat", "2", "dog")
        assert truth(data.test, 0) == [[[10, 5, 30, 15, 3, 1]]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": {"width": 80}}, r"a\.png the width 80"),
        ({"image": {"file_name": "b.png"}}, r"b\.png, which is not there"),
        ({"bbox": [30, 5, 20, 10]}, r"annotations\[0\] of a\.png: .* outside"),
        ({"bbox": [1, 2, 3]}, "not in COCO's format .*bbox"),
        ({"bbox": [0.1, 0.1, 0.5, 0.5]}, "fractions"),
        ({"category_id": 2}, "class 2 is not among"),
        ({"image_id": 8}, "no image has the id 8"),
    ],
)
def test_bad_coco_is_refused(tmp_path, change, message):
    picture(tmp_path / "a.png")
    with pytest.raises(InputError, match=message):
        load(coco(tmp_path / "boxes.json", **change))


def test_a_huge_json_file_is_refused_unread(tmp_path):
    with write(tmp_path / "boxes.json", "{").open("ab") as file:
        file.truncate(MAX_ANNOTATION_BYTES + 1)
    with pytest.raises(InputError, match="limit"):
        load(tmp_path / "boxes.json")


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_cover_their_object_in_a_turned_image(tmp_path, orientation):
    stored, exif = Image.new("L", (40, 20)), Image.Exif()
    stored.paste(255, (2, 3, 12, 8))
    exif[0x0112] = orientation
    save(tmp_path / "a.png", image=stored, exif=exif)
    x1, y1, x2, y2 = ImageOps.exif_transpose(Image.open(tmp_path / "a.png")).getbbox()
    upright = {"bbox": [x1, y1, x2 - x1, y2 - y1], "image": {"width": 20, "height": 40}}
    for annotation in ({"bbox": [2, 3, 10, 5]}, upright):
        data = load(coco(tmp_path / "boxes.json", **annotation))
        assert truth(data.test, 0) == [[[x1, y1, x2, y2, 3, 0]]]
        assert data.test.read(np.array([0]))[0, 0, y1:y2, x1:x2].sum() == 50


def test_coco_boxes_on_an_upside_down_image_are_refused(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3
    picture(tmp_path / "a.png", exif=exif)
    with pytest.raises(InputError, match="EXIF"):
        load(coco(tmp_path / "boxes.json"))


def test_python_data_in_torchvisions_forms():
    images = [torch.rand(3, 20, 40), torch.rand(3, 8, 9)]
    targets = [
        {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0)},
        {"boxes": torch.tensor([[1.0, 2, 3, 4]]), "labels": torch.tensor([2]), "iscrowd": [1]},
    ]
    items = [*zip(images, targets, strict=True)]
    loader = DataLoader(items, 2, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))
    for source in ((images, targets), items, loader, {"test": items, "train": items}):
        assert claim(source) == Claim.YES
        data = load(source)
        assert truth(data.test, 1) == [[[1, 2, 3, 4, 2, 1]]]
        assert torch.equal(data.test.read(np.array([1]))[0], images[1])
        assert data.test.class_sources() == {2: "image 1"}
    with pytest.raises(InputError, match="collate_fn"):
        load(DataLoader(items, collate_fn=lambda batch: ([batch[0][0] / 2], [batch[0][1]])))
    boxes = tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYWH", canvas_size=(8, 9))
    with pytest.raises(InputError, match=r"image 0: .*XYWH"):
        load((images[1:], [{"boxes": boxes, "labels": [1]}]))


def test_the_lists_that_coco_detection_gives():
    objects = [{"bbox": [1, 2, 3, 4], "category_id": 5, "iscrowd": 0}]
    items = [(Image.new("RGB", (9, 9), "white"), target) for target in ([], objects)]
    assert claim(items) == Claim.YES
    assert truth(load(items).test, 0, 1) == [[PADDING], [[1, 2, 4, 6, 5, 0]]]


def test_classification_data_is_not_claimed(tmp_path):
    save(tmp_path / "val/cat/a.png", tmp_path / "val/dog/a.png")
    write(tmp_path / "data.yaml", "val: val\nnames: [cat, dog]")
    write(tmp_path / "labels.json", '["cat", "dog"]')
    write(tmp_path / "coco_names.json", '["cat", "dog"]')
    arrays = (np.zeros((2, 4, 4)), np.arange(2))
    for source in (str(tmp_path), "mnist", "missing", None, arrays, [(arrays[0][0], 1)]):
        assert claim(source) == Claim.NO
