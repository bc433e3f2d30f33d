import pytest
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import FakeData

from harness import InputError
from harness.data.loader import Loader
from harness.loading.input_spec.transforms import spec_from_transform


def flipping(probability):
    return T.Compose([T.RandomHorizontalFlip(probability), T.ToTensor(), T.Normalize(0.5, 0.25)])


@pytest.mark.parametrize("probability", [0.5, 0.001])
def test_a_random_transform_is_refused_however_seldom_it_acts(probability):
    with pytest.raises(InputError, match="Give the evaluation transform"):
        spec_from_transform(flipping(probability))


def test_a_random_step_that_is_switched_off_is_accepted():
    assert spec_from_transform(flipping(0)).std == (0.25,)


def test_a_data_loader_that_normalises_is_told_where_the_values_go():
    with pytest.raises(InputError, match=r"Normalize step.*mean= and std="):
        Loader().load(DataLoader(FakeData(2, (3, 4, 4), transform=flipping(0))))
