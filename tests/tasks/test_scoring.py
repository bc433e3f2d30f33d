import faster_coco_eval
import numpy as np
import pytest
import torch

from harness.analysis.statistics import clustered_interval, jackknife_interval, paired, wilson
from harness.core.task_names import scoring_of
from harness.tasks.detection.task import Detection

SCORING = scoring_of("detection")


def verdicts(detections, objects):
    """Score one image. Each row is a box, its class, and a score or a flag for a crowd."""
    rows = torch.tensor(detections, dtype=torch.float32).reshape(-1, 6)
    output = [{"boxes": rows[:, :4], "labels": rows[:, 4], "scores": rows[:, 5]}]
    outputs = Detection().read(output, torch.zeros(1, 3, 1, 1), None)
    truth = torch.tensor([*objects, [0, 0, 0, 0, -1, 0]], dtype=torch.float32)[None]
    return {name: np.asarray(v) for name, v in Detection().score(outputs, truth).items()}


def random_scene(random):
    corners = random.uniform(0, 60, (random.integers(6), 2))
    boxes = np.hstack([corners, corners + random.uniform(10, 40, corners.shape)])
    objects = [[*box, random.integers(3), random.random() < 0.15] for box in boxes]
    near = [row for row in objects for _ in range(random.integers(3))]
    detections = [
        [*(np.array(row[:4]) + random.normal(0, 2.5, 4)), row[4] + (random.random() < 0.2), score]
        for row, score in zip(near, random.random(len(near)), strict=True)
    ]
    return np.float32(detections).tolist(), np.float32(objects).tolist()


def coco_summary(scenes, least_score=0):
    """COCO's usual evaluation of a file of results: mAP, AP50, and the objects that are matched."""

    def entries(side):
        for image, scene in enumerate(scenes, start=1):
            for x1, y1, x2, y2, label, last in scene[side]:
                box = [x1, y1, x2 - x1, y2 - y1]
                yield {"image_id": image, "category_id": int(label), "bbox": box}, last

    annotations = [
        entry | {"id": i, "iscrowd": int(crowd), "area": entry["bbox"][2] * entry["bbox"][3]}
        for i, (entry, crowd) in enumerate(entries(1), start=1)
    ]
    images = [{"id": i + 1} for i in range(len(scenes))]
    categories = [{"id": i, "name": str(i)} for i in range(4)]
    truth = faster_coco_eval.COCO(
        {"images": images, "categories": categories, "annotations": annotations}
    )
    found = truth.loadRes([e | {"score": s} for e, s in entries(0) if s >= least_score])
    evaluation = faster_coco_eval.COCOeval_faster(truth, found, "bbox")
    evaluation.run()
    sizes = np.bincount([a["category_id"] for a in annotations if not a["iscrowd"]], minlength=4)
    matched = (evaluation.eval["recall"][0, :, 0, -1] * sizes).sum()
    return evaluation.stats[0], evaluation.stats[1], round(matched)


def test_objects_and_average_precision_are_those_of_cocos_evaluation():
    random = np.random.default_rng(0)
    scenes = [random_scene(random) for _ in range(40)]
    parts = [verdicts(*scene) for scene in scenes]
    joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    mean_ap, ap50, _ = coco_summary(scenes)
    assert SCORING.metrics(joined, []) == pytest.approx({"map": mean_ap, "ap50": ap50})
    assert 0 < joined["correct"].sum() == coco_summary(scenes, least_score=0.5)[2]
    assert joined["units"].sum() == sum(not row[5] for _, rows in scenes for row in rows)


def test_objects_vanish_change_class_and_appear():
    def box(place, label, last):
        return [20 * place, 0, 20 * place + 10, 10, label, last]

    objects = [box(0, 0, 0), box(1, 0, 0), box(2, 0, 0), box(3, 0, 0), box(4, 0, 1)]
    clean = verdicts([box(0, 0, 0.9), box(1, 0, 0.9), box(2, 0, 0.9), box(7, 0, 0.9)], objects)
    attacked = [box(0, 0, 0.9), box(0, 0, 0.8), box(1, 0, 0.4), box(2, 1, 0.9), box(4, 0, 0.9)]
    attacked += [box(7, 0, 0.9), box(8, 0, 0.9), box(9, 1, 0.9), box(10, 0, 0.4)]
    changes = SCORING.changes(clean, verdicts(attacked, objects))
    assert changes == {"vanished": 1, "changed_class": 1, "appeared": 2}


def test_one_box_finds_only_one_of_two_objects():
    objects = [[0, 0, 10, 10, 0, 0], [1, 0, 11, 10, 0, 0]]
    assert verdicts([[0, 0, 10, 10, 0, 0.9]], objects)["correct"].item() == 1


@pytest.mark.slow
def test_an_interval_covers_although_the_pixels_of_an_image_go_together():
    random, covered, covered_by_pixels = np.random.default_rng(0), 0, 0
    for _ in range(300):
        units = random.integers(200, 2000, 25)
        correct = random.binomial(units, random.beta(3, 1, 25))
        low, high = clustered_interval(correct, units)
        covered += low < 0.75 < high
        low, high = wilson(correct.sum(), units.sum())
        covered_by_pixels += low < 0.75 < high
    assert 0.92 < covered / 300 < 0.99
    assert covered_by_pixels / 300 < 0.3


def test_where_nothing_is_left_the_interval_counts_images():
    units = np.array([1000, 0, 3000, 500])
    assert clustered_interval(0 * units, units) == wilson(0, 3)


def test_the_jackknife_of_a_mean_is_its_t_interval():
    values = np.random.default_rng(0).uniform(0.3, 0.7, 10)
    whole = {"mean": values.mean(), "fixed": 0.0}
    intervals = jackknife_interval(lambda kept: whole | {"mean": values[kept].mean()}, whole, 10)
    half = 2.262157 * values.std(ddof=1) / np.sqrt(10)
    assert intervals["mean"] == pytest.approx((values.mean() - half, values.mean() + half))
    assert np.isnan(intervals["fixed"]).all()


def test_a_paired_test_counts_images_and_not_pixels():
    units, before = np.full(30, 10_000), np.full(30, 9000)
    assert paired(before, before - 9000 * (np.arange(30) == 0), units).p > 0.3
    small_drop = paired(before, before - 10 - np.arange(30), units)
    assert small_drop.p < 1e-6
    assert small_drop.low < small_drop.difference == pytest.approx(24.5e-4) != small_drop.high
