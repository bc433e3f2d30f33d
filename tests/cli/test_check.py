import numpy as np

import harness
from tests.support import digits, first, linear_model


def test_check_fails_a_normalisation_that_fits_clearly_worse_than_another(cli):
    images, labels = first(digits()["test"], 100)
    np.savez("d.npz", x_test=images, y_test=labels)
    harness.register_model("mine", lambda dataset: linear_model())
    line = "check --models mine --dataset d.npz"
    assert "FAIL  preprocessing" not in cli(line).out
    outcome = cli(f"{line} --mean 0.9 --std 0.1")
    assert outcome.status == 1
    assert "FAIL  preprocessing" in outcome.out
    assert "With --mean 0 --std 1 it gets" in outcome.out
