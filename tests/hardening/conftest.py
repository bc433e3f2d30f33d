import functools

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import harness
from harness.loading.checkpoints.hardened import read_hardening
from tests.support import digits


def small_network(batch_norm=False):
    norm = [nn.BatchNorm2d(8)] if batch_norm else []
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 4, 2), *norm, nn.ReLU(), nn.Flatten()),
        *(nn.Linear(200, 32), nn.ReLU(), nn.Linear(32, 10)),
    )


@functools.cache
def _trained_state(batch_norm):
    torch.manual_seed(0)
    network = small_network(batch_norm)
    images, labels = (torch.as_tensor(part) for part in digits()["train"])
    optimiser = torch.optim.Adam(network.parameters(), 0.01)
    for rows in torch.randint(len(images), (150, 64)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(images[rows].float()), labels[rows]).backward()
        optimiser.step()
    return network.state_dict()


def trained_network(batch_norm=False):
    network = small_network(batch_norm)
    network.load_state_dict(_trained_state(batch_norm))
    return network.eval()


@pytest.fixture
def files():
    """Register the architecture `net`, and write its checkpoint and the data."""
    harness.register_model("net", lambda dataset: small_network())
    torch.save(trained_network().state_dict(), "best.pt")
    (x, y), (x_test, y_test) = digits().values()
    np.savez("data.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    return "--models net --weights best.pt --dataset data.npz"


class Trained(BaseException):
    """Raised in place of the evaluation."""


@pytest.fixture
def train_only(monkeypatch, tmp_path):
    """A function that hardens without the evaluation, and returns the record and the weights."""

    def stop(*_):
        raise Trained

    monkeypatch.setattr("harness.pipeline.run_on", stop)

    def train(model, data=None, out="run", **options):
        with pytest.raises(Trained):
            harness.harden(model, data or digits(), out=out, quiet=True, **options)
        file = tmp_path / out / "hardened.safetensors"
        return read_hardening(file), load_file(file)

    return train
