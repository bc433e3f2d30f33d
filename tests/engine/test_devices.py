"""The fast copies on a simulated GPU and on a real one."""

import pytest

from tests.engine.fast_copy.support import (
    COUNT,
    OPTIONS,
    Affine,
    copy_small_models,
    near_the_boundary,
)
from tests.simulated_gpu import DEVICES, using
from tests.support import counts, measure


@pytest.mark.parametrize("device", DEVICES)
def test_a_search_in_bfloat16_breaks_what_the_closed_form_says(monkeypatch, device):
    copy_small_models(monkeypatch)
    model, data = Affine(), near_the_boundary(spread=0.01)
    with using(device):
        results = measure(model, data, device=device, **OPTIONS)
    assert results.manifest.entries[0].observed.in_bfloat16 > COUNT
    assert counts(results) == [COUNT // 2]
