import numpy as np
import pytest
import torch
from torch import nn

import harness
from harness.reports.figures.detection_figures import histogram_chart
from harness.reports.run_report import threat_views
from harness.reports.sections.tables import at_threshold
from tests.support import digits, first, linear_model, measure

pytestmark = pytest.mark.slow


def test_values_beyond_a_histograms_axis_are_counted_in_words_and_in_no_bin():
    class Detecting(harness.ModelAdapter):
        def forward(self, images):
            return nn.functional.pad(images.mean((1, 2, 3))[:, None], (0, 1))

        def predict(self, images):
            # The first pixel sets the signal: evenly spread in its logarithm, and 0 for a fifth.
            level = images[:, 0, 0, 0]
            return harness.Prediction(self(images), {"s": torch.where(level < 0.2, 0, 1e6**level)})

    images = np.tile(np.linspace(0, 1, 400, dtype="float32")[:, None, None, None], (1, 1, 2, 2))
    results = measure(Detecting(None), (images, np.arange(400) % 2), attacks="fgsm", eps=0.001)
    (panel,) = next(histogram_chart(threat_views(results)[0])).panels
    clean = panel.series[0]
    assert panel.x_title == "log₁₀(s)"
    assert clean.remark == "20.0% left of the axis"
    assert sum(clean.y) == pytest.approx(0.8)
    assert max(clean.y) < 0.05


def test_the_worst_case_of_a_detector_names_the_attacks_that_have_no_row():
    options = {"attacks": ["fgsm", "min-norm:steps=5"], "eps": 0.1, "detectors": "squeezing"}
    results = measure(linear_model(), first(digits()["test"], 40), **options)
    table = next(at_threshold(threat_views(results)[0]))
    assert [*dict.fromkeys(row[1] for row in table.rows)] == ["worst-case", "fgsm"]
    assert "stopped at the decision boundary: min-norm:steps=5." in table.caption
