"""Whole runs of each task on a simulated GPU and on a real one, against known results."""

import pytest
import torch

from tests.simulated_gpu import DEVICES, using
from tests.support import counts, measure
from tests.tasks.detection.test_models_modules import small
from tests.tasks.known import (
    CellDetector,
    coloured_cells,
    linear_labels,
    per_pixel,
    random_images,
    robust_pixels,
    worst_label_logits,
)

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("device", DEVICES)]


def worst_case(model, data, device, **options):
    with using(device):
        results = measure(model, data, preset="standard", device=device, **options)
    assert not results.manifest.failures
    return counts(results)


def test_multi_label(device):
    model, (images, truth) = linear_labels(count=8)
    expected = ((worst_label_logits(model, images, truth, 0.05) > 0) == truth).sum()
    assert worst_case(model, (images, truth), device, eps=0.05) == [expected]


def test_segmentation(device):
    model, data = per_pixel(count=4)
    assert worst_case(model, data, device, eps=0.1) == [robust_pixels(model, *data, 0.1)]


def test_detection(device):
    data, brightness = coloured_cells(4)
    assert worst_case(CellDetector(), data, device, eps=0.1) == [(brightness >= 0.6).sum()]


@pytest.mark.parametrize("kind", ["FasterRCNN", "RetinaNet"])
def test_torchvisions_detectors_lose_their_own_detections(kind, device):
    network, images = small(kind), random_images(2, (3, 48, 48))
    with torch.no_grad():
        found = network(images)
    truth = [{key: one[key][one["labels"] > 0][:2] for key in ("boxes", "labels")} for one in found]
    options = {"attacks": "multi-loss:steps=5", "eps": [0, 0.3], "score_threshold": 0.1}
    with using(device):
        results = measure(network, (images, truth), device=device, **options)
    clean, attacked = counts(results)
    assert attacked < clean == 4
