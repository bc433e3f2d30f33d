import pytest
import torch

from harness.reports.run_report import threat_views
from harness.reports.sections import methods
from harness.reports.sections.threat_model import describe_attack
from tests.support import KNOWN_DATA, Wrapped, known_model, measure


@pytest.mark.parametrize(("threat", "is_variant"), [("l1:0.4", True), ("linf:0.1", False)])
def test_apgd_is_called_a_variant_only_under_l1(threat, is_variant):
    results = measure(known_model(), KNOWN_DATA, threats=threat, attacks="apgd:steps=10")
    assert ("differs from the cited work for apgd" in methods.paragraph(results)) == is_variant


@pytest.mark.slow
def test_attacks_that_were_added_are_told_in_the_methods_and_not_in_a_note():
    def blind_once_attacked(net, images):
        is_clean = (images[:, None] == torch.as_tensor(KNOWN_DATA[0])).flatten(2).all(2).any(1)
        return torch.where(is_clean[:, None], net(images), net(images).detach())

    model = Wrapped(known_model(), blind_once_attacked)
    results = measure(model, KNOWN_DATA, attacks="pgd:steps=5", eps=0.1)
    assert "Gradients of m were missing or unusable" in methods.paragraph(results)
    assert not any("square" in note for note in results.manifest.notes)
    plain = measure(known_model(), KNOWN_DATA, attacks="square:queries=5", eps=0.1)
    assert "missing or unusable" not in methods.paragraph(plain)


@pytest.mark.parametrize(
    ("summary", "expected"),
    [("A short run", "a short run"), ("Auto-PGD on", "Auto-PGD on"), ("DeepFool", "DeepFool")],
)
def test_an_attacks_summary_keeps_only_the_capitals_of_names(summary, expected):
    (view,) = threat_views(measure(known_model(), KNOWN_DATA, attacks="fgsm", eps=0.1))
    view.models[0].entry.attacks["fgsm"].summary = summary
    assert describe_attack(view, "fgsm") == f"fgsm ({expected})"
