"""Bold follows the ranking, and so never separates a tie."""

import pytest

from harness.reports.document import BestCell
from harness.reports.run_report import dataset_views
from harness.reports.sections.bold import rows_with_best
from tests.reports.sections.test_verdict import DATA, nudged, weaker
from tests.support import linear_model, measure


def bold(view, column):
    return {name for name, cell in rows_with_best(view, [column]) if isinstance(cell, BestCell)}


@pytest.mark.parametrize(("others", "expected"), [({}, set()), ({"weak": weaker()}, {"a", "b"})])
def test_tied_models_are_bold_together_or_not_at_all(others, expected):
    models = {"a": linear_model(), "b": nudged(), **others}
    threats = ["linf:0.08", "l2:0.1"]
    results = measure(models, DATA, attacks="fgsm", threats=threats, no_detection=True)
    (view,) = dataset_views(results)
    for threat, eps in (("linf", 0.08), ("union", None)):
        column = {name: view.worst_case(name, eps, threat) for name in models}
        assert column["a"]["accuracy"] != column["b"]["accuracy"]
        assert bold(view, column) == expected
    assert not bold(view, {name: view.clean(name) for name in models})
