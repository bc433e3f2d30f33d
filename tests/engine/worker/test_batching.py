"""Work items that share a search, as they do on a GPU."""

import pandas as pd
import pytest

from tests.support import Wrapped, all_records, digits, first, linear_model, measure


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"eps": [0, 0.05, 0.1], "no_detection": True},
        {"eps": 0.6, "norm": "l2", "target": "random", "no_detection": True},
        {"eps": 0.06, "detectors": "squeezing"},
    ],
)
def test_the_records_are_those_of_separate_searches(monkeypatch, options):
    for module in "engine.items", "loading.slicing":
        monkeypatch.setattr(f"harness.{module}.slice_size", lambda *_: 9)
    calls = []

    def run(out):
        calls.append(0)

        def counted(network, images):
            calls[-1] += 1
            return network(images)

        # Double precision keeps rounding in a batch of another size from flipping a comparison.
        model, data = Wrapped(linear_model().double(), counted), first(digits()["test"], 27)
        return measure(model, data, preset="standard", out=out, **options)

    apart = run("apart")
    monkeypatch.setattr(
        "harness.engine.executors.in_process.PIXELS_PER_BATCHED_SEARCH", {"cpu": 27 * 144}
    )
    shared = run("shared")

    pd.testing.assert_frame_equal(all_records("apart"), all_records("shared"), atol=1e-5)
    pd.testing.assert_frame_equal(apart.cost, shared.cost)
    assert calls[1] < 0.8 * calls[0]
