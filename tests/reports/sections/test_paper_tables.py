"""What a report says beside the KCN paper."""

import numpy as np
import pytest

from harness.core.code_hash import BUILT_IN
from harness.reports.run_report import threat_views
from harness.reports.sections.paper_tables import beside_the_paper
from tests.reports.sections.test_verdict import DATA, nudged, weaker
from tests.support import linear_model, measure


@pytest.mark.parametrize(
    ("kcn", "capsnet", "expected"),
    [
        (weaker, linear_model, ["Our ranking is the reverse of the authors'.", "Why."]),
        (nudged, linear_model, ["This run does not confirm the authors' ranking.", "Why."]),
        (linear_model, weaker, ["Our ranking agrees with the authors'."]),
    ],
)
def test_our_ranking_is_set_against_the_authors(kcn, capsnet, expected, tmp_path):
    def leads(results):
        views = threat_views(results)
        return [block.lead for block in beside_the_paper(views, views) if block.kind == "text"]

    np.savez(tmp_path / "mnist.npz", x=DATA[0], y=DATA[1])
    models = {"kcn": kcn(), "capsnet": capsnet()}
    results = measure(models, str(tmp_path / "mnist.npz"), attacks="fgsm", eps=0.08)
    assert not leads(results)  # A user's own models and data only share the paper's names.
    results.manifest.settings["dataset"] = ["mnist"]
    for entry in results.manifest.entries:
        entry.code_hash = BUILT_IN
    assert leads(results) == expected
