"""The named data sets. Means and deviations define the normalised unit of ε."""

from dataclasses import dataclass

from harness.core.info import DatasetInfo
from harness.core.registry import canonical_name

_DIGITS = tuple("0123456789")
_OBJECTS = (
    "airplane",
    "automobile",
    "bird",
    "cat",
    "deer",
    "dog",
    "frog",
    "horse",
    "ship",
    "truck",
)
_CLOTHES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
_GREY, _COLOUR = (1, 28, 28), (3, 32, 32)


@dataclass(frozen=True)
class Named:
    info: DatasetInfo
    summary: str
    torchvision_class: str | None = None
    images_of: str | None = None
    """Another named set, if this one differs from it only in its constants."""


CATALOG = [
    Named(
        DatasetInfo("mnist", _GREY, 10, (0.1307,), (0.3081,), _DIGITS),
        "Handwritten digits, 28×28 grey",
        "MNIST",
    ),
    Named(
        DatasetInfo("fashion-mnist", _GREY, 10, (0.2860,), (0.3530,), _CLOTHES),
        "Clothes, 28×28 grey",
        "FashionMNIST",
    ),
    Named(
        # The KCN paper's constants. The data's own deviation is about 0.2.
        DatasetInfo("svhn", _COLOUR, 10, (0.5,) * 3, (0.5,) * 3, _DIGITS),
        "House numbers, 32×32 colour",
        "SVHN",
    ),
    Named(
        DatasetInfo(
            "cifar10", _COLOUR, 10, (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616), _OBJECTS
        ),
        "Animals and vehicles, 32×32 colour",
        "CIFAR10",
    ),
    Named(
        DatasetInfo(
            "cifar10-kcn", _COLOUR, 10, (0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761), _OBJECTS
        ),
        "cifar10, normalised with the constants that the KCN paper prints",
        "CIFAR10",
        images_of="cifar10",
    ),
    Named(
        DatasetInfo("digits", _GREY, 10, (0.3055,), (0.3253,), _DIGITS),
        "scikit-learn's bundled digits, enlarged to 28×28; needs no download",
    ),
]


def find_named(text: str) -> Named | None:
    return next(
        (named for named in CATALOG if canonical_name(named.info.name) == canonical_name(text)),
        None,
    )
