"""An architecture of your own. Load its checkpoint with --weights my-net=FILE."""

from torch import nn

import harness


@harness.register_model("my-net")
def my_net(dataset: harness.DatasetInfo) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, dataset.classes))
