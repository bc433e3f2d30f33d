"""The simulated GPU refuses what CUDA refuses, and allows what CUDA allows."""

from contextlib import suppress

import numpy as np
import pytest
import torch

from tests.simulated_gpu import DEVICE, NAME, using

FAULTS = {
    "a new tensor": lambda x: x + torch.ones(3),
    "an array": lambda x: torch.cat([x[1:], torch.from_numpy(np.ones(3, np.float32))]),
    "a module": lambda x: torch.nn.Linear(3, 1)(x),
    "numpy": lambda x: (2 * x).numpy(),
    "indices": lambda x: x.cpu()[x.argsort()],
    "a generator": lambda x: torch.rand(3, device=x.device, generator=torch.Generator()),
    "integers": lambda x: x.long() @ x.long(),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_even_if_it_is_caught(fault):
    with pytest.raises(AssertionError, match=r"device|CUDA"), using(NAME), suppress(RuntimeError):
        FAULTS[fault](torch.ones(3).to(NAME))


def test_copies_numbers_and_host_indices_are_allowed():
    with using(NAME):
        host = torch.ones(3)
        x = host.to(NAME)[torch.arange(3)] * torch.tensor(2.0)
        x[:1] = host[:1]
        assert torch.nn.Linear(3, 1).to(x.device)(x).device == DEVICE
        assert (x.cpu() + host).numpy().tolist() == [2, 3, 3]
