"""Whole runs of `standard` on models whose worst case is known."""

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, jaccard_score
from torch import nn

from harness.analysis.results import select
from tests.support import Wrapped, codes, counts, measure
from tests.tasks.known import (
    CellDetector,
    coloured_cells,
    linear_labels,
    per_pixel,
    robust_pixels,
    worst_label_logits,
)

pytestmark = pytest.mark.slow


def standard(model, data, **options):
    return measure(model, data, preset="standard", **options)


def test_each_label_has_its_own_worst_case():
    model, (images, truth) = linear_labels()
    results = standard(model, (images, truth), eps=[0.02, 0.05])
    assert results.clean[["n", "images"]].values.tolist() == [[120, 30]]
    for row in select(results.robustness, attack="worst-case").to_dict("records"):
        logits = worst_label_logits(model, images, truth, row["eps"])
        is_robust = ((logits > 0) == truth).numpy()
        assert 0 < row["correct"] == is_robust.sum() < 107
        assert row["all_correct"] == pytest.approx(is_robust.all(1).mean())
        assert row["map"] == pytest.approx(average_precision_score(truth, logits))
        by_label = select(results.classes, eps=row["eps"])["worst_case_accuracy"]
        assert by_label.tolist() == pytest.approx(is_robust.mean(0))
        flipped = ((model(images) > 0) == truth).numpy() & ~is_robust
        assert (row["removed"], row["added"]) == tuple(flipped[truth == v].sum() for v in (1, 0))


def test_labels_under_l2_and_a_patch():
    model, (images, truth) = linear_labels()
    images = 0.3 + 0.4 * images  # No pixel can reach 0 or 1 under ℓ2.
    weight, towards_wrong = model[1].weight.detach(), 1 - 2 * truth
    margins = towards_wrong * model(images).detach()
    slopes = (towards_wrong[:, :, None] * weight).unflatten(2, (3, 4, 4))
    gains = torch.maximum(slopes * (1 - images[:, None]), -slopes * images[:, None]).sum(2)
    by_l2 = margins + 0.1 * weight.norm(dim=1) <= 0
    by_patch = margins + gains.amax((2, 3)) <= 0
    results = standard(model, (images, truth), threats=["l2:0.1", "patch:1"])
    assert counts(results) == [by_l2.sum(), by_patch.sum(), (by_l2 & by_patch).sum()]
    assert by_l2.any()


def test_a_saturated_sigmoid_hides_no_label():
    model, data = linear_labels()
    confident = Wrapped(model, lambda network, images: (300 * network(images)).sigmoid())
    expected = ((worst_label_logits(model, *data, 0.05) > 0) == data[1]).sum()
    assert counts(standard(confident, data, eps=0.05)) == [expected]


ENDINGS = {
    "logits": lambda scores: scores,
    "large logits": lambda scores: 1e4 * scores,
    "a saturated softmax": lambda scores: (1e3 * scores).softmax(1),
    "a dict": lambda scores: {"aux": -scores, "out": scores},
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_pixel_that_can_be_broken_is(ending):
    model, (images, masks) = per_pixel(classes=2 if "softmax" in ending else 5)
    ended = Wrapped(model, lambda network, x: ENDINGS[ending](network(x)))
    results = standard(ended, (images, masks), eps=[0.02, 0.1])
    assert counts(results) == [robust_pixels(model, images, masks, eps) for eps in (0.02, 0.1)]
    truth, predicted = masks[masks != 255], model(images).argmax(1)[masks != 255]
    assert results.clean["n"].item() == len(truth)
    assert results.clean["miou"].item() == pytest.approx(
        jaccard_score(truth, predicted, average="macro")
    )
    assert select(results.classes, eps=0.1)["clean_iou"].tolist() == pytest.approx(
        jaccard_score(truth, predicted, average=None)
    )


def test_one_channel_of_probabilities_is_two_classes():
    model, (images, masks) = per_pixel(classes=2)
    single = Wrapped(model, lambda network, x: (50 * network(x).diff(dim=1)).sigmoid())
    assert counts(standard(single, (images, masks), eps=0.1)) == [
        robust_pixels(model, images, masks, 0.1)
    ]


def test_pixels_under_l2_come_near_the_knapsack():
    """The budget is best spent on the pixels that are nearest to the boundary."""
    model, (images, _) = per_pixel(classes=2)
    images = 0.35 + 0.3 * images
    logits = model(images).detach()
    distances = logits.diff(dim=1).flatten(1).abs() / model.weight.detach().diff(dim=0).norm()
    exact = int((distances.square().sort().values.cumsum(1) > 0.15**2).sum())
    (left,) = counts(standard(model, (images, logits.argmax(1)), threats="l2:0.15"))
    assert exact <= left <= exact + 0.03 * distances.numel() < 0.8 * distances.numel()


def test_objects_in_images_of_several_sizes():
    data, brightness = coloured_cells()
    results = standard(CellDetector(), data, eps=[0.1, 0.2])
    found = [int((brightness - eps >= 0.5).sum()) for eps in (0, 0.1, 0.2)]
    assert results.clean[["n", "correct", "images"]].values.tolist() == [[18, found[0], 12]]
    worst = select(results.robustness, attack="worst-case")
    assert worst["correct"].tolist() == found[1:] != [found[0]] * 2
    assert worst["vanished"].tolist() == [found[0] - count for count in found[1:]]
    assert select(results.images, eps=0.2)["correct"].sum() == found[2]
    assert not codes(results)


def test_the_score_threshold_decides_what_is_found():
    data, brightness = coloured_cells()
    results = standard(CellDetector(), data, eps=0.1, score_threshold=0.9)
    assert counts(results) == [(20 * (brightness - 0.1 - 0.5) >= np.log(9)).sum()]


def test_a_patch_hides_one_object_of_each_image():
    (images, truth), brightness = coloured_cells()
    by_image = np.split(brightness >= 0.5, np.cumsum([len(t["labels"]) for t in truth])[:-1])
    (left,) = counts(standard(CellDetector(), (images, truth), threats="patch:8"))
    assert 0 < left <= sum(max(found.sum() - 1, 0) for found in by_image)


def test_objects_appear_in_an_empty_image():
    (images, truth), _ = coloured_cells(4)
    images[3] = torch.full((3, 16, 16), 0.45)
    results = standard(CellDetector(), (images, truth), eps=0.1)
    assert select(results.robustness, attack="worst-case")["appeared"].item() == 4


def test_the_audit_sends_every_image_on_only_if_the_full_attack_gains():
    model, data = linear_labels(count=60)
    (row,) = standard(model, data, eps=0.01).audit.to_dict("records")
    assert (row["survivors"], row["full"], row["broke"]) == (60, 40, 0)

    model, data = per_pixel(count=60)
    results = standard(model, data, eps=0.1)
    assert results.audit["full"].item() == 60
    assert counts(results) == [robust_pixels(model, *data, 0.1)]
    assert counts(results, "short-multi-loss") > counts(results)


def test_a_missing_normalisation_is_found_by_trial():
    model, (images, _) = per_pixel(count=32)
    nn.init.zeros_(model.bias)
    masks = model(2 * images - 1).argmax(1)
    results = measure(model, (images, masks), attacks="none")
    assert results.clean["accuracy"].item() == 1
    assert results.manifest.settings["mean"] == ["m=0.5"]


def test_the_trial_does_not_reward_a_detector_for_reporting_everything():
    data, brightness = coloured_cells(40)
    results = measure(CellDetector(), data, attacks="none")
    assert results.clean["correct"].item() == (brightness >= 0.5).sum() < len(brightness)
