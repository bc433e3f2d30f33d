"""A run that searches on a fast copy breaks the images that a closed form says it must."""

import pytest
import torch

from harness.engine.fast_copy import copies
from harness.reports.sections import methods
from tests.engine.fast_copy.support import (
    COUNT,
    OPTIONS,
    Affine,
    copy_small_models,
    near_the_boundary,
)
from tests.support import counts, measure


@pytest.fixture(autouse=True)
def _copies(monkeypatch):
    copy_small_models(monkeypatch)


def is_copy():
    modes = torch.overrides._get_current_function_mode_stack()
    return any(isinstance(mode, copies.FastKernels) for mode in modes)


def rounded_passes(results):
    return results.manifest.entries[0].observed.in_bfloat16


def test_bfloat16_loses_no_image_however_near_to_the_boundary_it_is():
    results = measure(Affine(), near_the_boundary(spread=0.01), **OPTIONS)
    assert rounded_passes(results) > COUNT
    assert counts(results) == [COUNT // 2]
    assert "searched on a bfloat16 copy" in methods.paragraph(results)


def test_a_named_attack_searches_on_the_float32_copy():
    on_copy = []
    model = Affine(lambda images, logits: on_copy.append(len(images) * is_copy()) or logits)
    results = measure(model, near_the_boundary(0.01), attacks="short-search", **OPTIONS)
    assert counts(results) == [COUNT // 2]
    assert sum(on_copy) > 10 * COUNT
    assert not rounded_passes(results)
    assert "bfloat16" not in methods.paragraph(results)


def fails_in_a_search(images, logits):
    if is_copy() and len(images) > 100:
        raise RuntimeError("no kernel for this batch")
    return logits


def errs_on_attacked_images(shift):
    """Return a fault that the probe's clean images do not show."""
    clean = torch.from_numpy(near_the_boundary(0.5)[0]).flatten(1)

    def interfere(images, logits):
        if not is_copy():
            return logits
        is_attacked = (images.flatten(1)[:, None] != clean).any(2).all(1)
        return logits + is_attacked[:, None] * torch.tensor([0, shift])

    return interfere


def reverses_the_gradient(images, logits):
    return 2 * logits.detach() - logits if is_copy() else logits


FAULTS = {
    "fails": lambda: fails_in_a_search,
    "claims successes": lambda: errs_on_attacked_images(50.0),
    "hides successes": lambda: errs_on_attacked_images(-50.0),
    "misleads": lambda: reverses_the_gradient,
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("attacks", [None, "pgd:steps=5"], ids=["bfloat16", "float32"])
def test_a_copy_that_fails_or_disagrees_does_no_harm(fault, attacks):
    options = OPTIONS | ({"attacks": attacks} if attacks else {})
    results = measure(Affine(FAULTS[fault]()), near_the_boundary(0.5), **options)
    assert not results.manifest.failures
    assert counts(results) == [COUNT // 2]


def test_what_a_model_keeps_from_a_rounded_pass_never_reaches_the_judge():
    class Remembers(Affine):
        was_rounded = False

        def forward(self, images):
            self.was_rounded |= torch.is_autocast_enabled("cpu")
            assert is_copy() or not self.was_rounded
            return super().forward(images)

    results = measure(Remembers(), near_the_boundary(0.5), **OPTIONS)
    assert rounded_passes(results)
    assert counts(results) == [COUNT // 2]


def test_a_success_that_only_the_float32_copy_sees_is_attacked_again():
    # With batches of this size, no pass that is compared during the search holds an attacked image.
    options = OPTIONS | {"attacks": "apgd:steps=5", "batch_size": 20}
    results = measure(Affine(errs_on_attacked_images(50.0)), near_the_boundary(0.5), **options)
    assert counts(results) == [COUNT // 2]
