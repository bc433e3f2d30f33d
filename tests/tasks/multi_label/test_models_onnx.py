"""A multi-label ONNX file that ends in a sigmoid gives the logit of each label."""

from pathlib import Path

import numpy as np
import torch

import harness
from harness.models.onnx.factory import load
from tests.models.onnx.support import SHAPE, as_run_alone, images, matrix, write


def test_logits_are_whole_and_have_the_sign_of_the_files_decision():
    weights = 10 * matrix()
    weights[:, 0] = 1e-10  # This logit is positive, but its sigmoid rounds to 0.5.
    steps = "f = Flatten(x) z = MatMul(f, w) y = Sigmoid(z)"
    write(f"(float[n,3,4,6] x) => (float[n,5] y) {{ {steps} }}", w=weights)
    data = harness.DatasetInfo("data", SHAPE, 5, (0.5,), (0.25,), task="multi-label")
    model, batch = load(data, Path("net.onnx")), images()
    logits = batch.flatten(1) @ torch.from_numpy(weights)
    assert logits.abs().max() > 30
    for given in (batch, batch.clone().requires_grad_()):
        np.testing.assert_allclose(model(given).detach(), logits, atol=1e-3)
    assert torch.equal(model(batch) > 0, as_run_alone("net.onnx", batch) > 0.5)
