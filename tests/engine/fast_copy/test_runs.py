"""A run that searches on a fast copy breaks the images that a closed form says it must."""

import numpy as np
import pytest
import torch
from torch import nn

from harness.engine.fast_copy import copies
from harness.protocol import attack_choice
from harness.protocol.presets import Stage
from harness.reports.sections import methods
from tests.support import counts, measure

COUNT, EPS = 120, 0.01
OPTIONS = {"eps": EPS, "no_detection": True, "layout": "nchw"}


@pytest.fixture(autouse=True)
def _copies_of_small_models(monkeypatch):
    """Copy any model, emulate bfloat16 where it is missing, and keep `standard` to one attack."""
    monkeypatch.setattr(copies, "FEWEST_MULTIPLICATIONS", {torch.float32: 0, torch.bfloat16: 0})
    monkeypatch.setattr(copies, "has_bfloat16", lambda _: True)
    monkeypatch.setattr(attack_choice, "preset_stages", lambda *_: [Stage(("short-search",))])


class Affine(nn.Module):
    """An affine classifier, whose least margin in a ball has a closed form."""

    def __init__(self, interfere=lambda images, logits: logits):
        super().__init__()
        torch.manual_seed(0)
        self.interfere = interfere
        self.layers = nn.Sequential(
            nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3), nn.Flatten()
        ).extend([nn.Linear(128, 32), nn.Linear(32, 2)])
        self.eval().requires_grad_(False)
        self.layers[-1].weight *= 100
        self.layers[-1].bias -= self.layers(torch.full((1, 1, 8, 8), 0.5))[0]

    def forward(self, images):
        return self.interfere(images, self.layers(images))


def near_the_boundary(spread):
    """Return images of class 0, of which exactly half can be broken, all by at most `spread`."""
    network = Affine().double()
    images = 0.4 + 0.2 * torch.rand(COUNT, 1, 8, 8, dtype=torch.float64).requires_grad_()
    margins = network(images).diff()[:, 0]
    slope = torch.autograd.grad(margins[0], images)[0][0]
    reach = EPS * slope.abs().sum()
    wanted = reach * (spread * torch.linspace(-1, 1, COUNT) - 1)
    images = images + (wanted - margins).view(-1, 1, 1, 1) * slope / slope.square().sum()
    return images.detach().float().numpy(), np.zeros(COUNT, int)


def is_copy():
    return (
        bool(torch.overrides._get_current_function_mode_stack())
        and type(torch.overrides._get_current_function_mode_stack()[-1]) is copies.FastKernels
    )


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
