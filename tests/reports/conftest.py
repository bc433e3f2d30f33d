import functools

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import nn

import harness
from tests.reports.names import CLASSES, FILES, MODELS
from tests.support import digits, first, linear_model

SAVE = Figure.savefig


def linear(seed, classes, inputs=16):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, classes))


def worn(noise):
    model = linear_model()
    model[1].weight.data += noise * torch.randn(10, 144, generator=torch.Generator().manual_seed(0))
    return model


class Named(harness.ModelAdapter):
    class_names = CLASSES

    def __init__(self, network):
        super().__init__(None)
        self.network = network

    def forward(self, images):
        return self.network(images)


class Detecting(Named):
    def predict(self, images):
        return harness.Prediction(self(images), {"l2": images.diff().square().mean((1, 2, 3))})


def drawn_only_once(canvas, file, *, format, **options):
    """Draw a small PNG and no PDF, which is enough to show that the figure can be drawn."""
    if format == "png":
        SAVE(canvas, file, format=format, dpi=40)


@pytest.fixture(scope="session")
def results_of(reports):
    return functools.cache(lambda name: harness.load(reports / name))


@pytest.fixture(scope="session")
def reports(tmp_path_factory):
    """Return a folder of finished runs, with their reports."""
    folder, (images, labels) = tmp_path_factory.mktemp("reports"), first(digits()["test"], 70)
    for name, power in (("one", 1), ("two", 2)):
        np.savez(folder / name, x=images**power, y=labels)
    with (folder / "odd.csv").open("w") as listing:
        listing.write("path,label\n")
        for i, (image, label) in enumerate(zip(images, labels, strict=True)):
            file = f"{i}{FILES[i % len(FILES)]}.png"
            Image.fromarray(np.uint8(image[0] * 255)).save(folder / file)
            listing.write(
                ",".join('"' + t.replace('"', '""') + '"' for t in (file, CLASSES[label])) + "\n"
            )

    noise = np.random.default_rng(0).random((1000, 4, 4))
    usual = {"eps": "2/255 0.1", "attacks": ["fgsm", "noise"]}
    joint = {"threats": ["linf:0.03,0.1", "l2:0.5", "rotation:20", "contrast:1,3"], "certify": True}
    runs = {
        "wide": (
            {n: (Named if i else Detecting)(worn(i / 20)) for i, n in enumerate(MODELS)},
            folder / "odd.csv",
            usual,
        ),
        "joint": (
            {"good": worn(0), "worn": worn(0.5)},
            [folder / "one.npz", folder / "two.npz"],
            joint | {"attacks": ["fgsm", "grid"]},
        ),
        "binary": (linear(0, 2), (noise[:3], [0, 1, 0]), usual),
        "many-classes": (linear(0, 1000), (noise, np.arange(1000)), usual),
    }
    for name, (models, data, options) in runs.items():
        with pytest.MonkeyPatch.context() as patch:
            # Static figures are slow, and the joint run has dozens that no test looks at.
            save = (lambda *_, **__: None) if name == "joint" else drawn_only_once
            patch.setattr(Figure, "savefig", save)
            harness.evaluate(models, data, out=folder / name, quiet=True, **options)
    return folder
