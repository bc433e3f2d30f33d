"""Which findings the page shows under each choice of data set and threat."""

import numpy as np

from harness.reports.document import ALL_THREATS
from harness.reports.run_report import dataset_views, threat_views
from harness.reports.sections.trust import findings_by_choice
from tests.support import digits, first, linear_model, measure


def test_a_finding_shows_only_under_its_data_set_and_threat():
    images, labels = first(digits()["test"], 60)
    np.savez("good.npz", x=images, y=labels)
    np.savez("shifted.npz", x=images, y=(labels + 1) % 10)
    # FGSM leaves images under ℓ∞, which is then only an upper bound, and leaves none under ℓ2.
    results = measure(
        linear_model(),
        None,
        dataset=["good.npz", "shifted.npz"],
        threats=["linf:0.05", "l2:9"],
        attacks="fgsm",
        no_detection=True,
    )
    blocks = findings_by_choice(results, dataset_views(results), threat_views(results))

    def shown(dataset, threat):
        chosen = (b for b in blocks if (b.scope.dataset, b.scope.threat) == (dataset, threat))
        return " ".join(block.text for block in chosen)

    assert shown("good", "l2") == "No check found a problem on good (ℓ2)."
    for threat in ("linf", ALL_THREATS):
        assert "only an upper bound" in shown("good", threat)
        assert "guessing" not in shown("good", threat)
    assert all("guessing" in shown("shifted", threat) for threat in ("linf", "l2", ALL_THREATS))
    in_markdown = [(block.lead, block.text) for block in blocks if not block.is_page_only]
    assert len(in_markdown) == len(results.findings)
