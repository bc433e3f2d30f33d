"""The number of images in a work item, and the check on attacks that need all images in one."""

from collections.abc import Iterator, Sequence

from harness.core.errors import InputError
from harness.data.splits import Indices, Split
from harness.loading.loaded_model import LoadedModel
from harness.protocol.attacks import NamedAttack
from harness.protocol.data_protocol import Protocol

# These sizes are our choice. Larger slices fill the batches better, and smaller ones need less
# memory and lose less work when they fail. A remote service fails most often.
_MOST_IMAGES = 1000
_MOST_IMAGES_FOR_A_SERVICE = 50
_FEWEST_IMAGES = 16
_MOST_PIXEL_VALUES = 2**22


def slice_size(loaded: LoadedModel, image_size: Sequence[int] | None = None) -> int:
    """Return the number of images in one work item, which must not change when a run resumes."""
    most = _MOST_IMAGES_FOR_A_SERVICE if loaded.may_be_a_service else _MOST_IMAGES
    # The outputs for a single image can fill the memory, except those of a classifier.
    fewest = _FEWEST_IMAGES if loaded.scoring.has_one_class else 1
    values = loaded.values_per_image(image_size or loaded.image_shape[1:])
    return min(most, max(fewest, _MOST_PIXEL_VALUES // values))


def same_size_slices(
    loaded: LoadedModel, split: Split, indices: Indices, most: int | None = None
) -> Iterator[Indices]:
    """Cut the positions in `indices` into slices of one image size, so that nothing is padded."""
    for group in split.same_size_groups(indices):
        size = slice_size(loaded, split.sizes(indices[group[:1]])[0].tolist())
        size = min(size, most or size)
        yield from (group[start : start + size] for start in range(0, len(group), size))


def require_one_slice(attack: NamedAttack, loaded: LoadedModel, protocol: Protocol) -> None:
    """Refuse a universal attack that would fit another perturbation to each slice of images."""
    if not attack.attack._is_universal:
        return
    reason = f"{attack.name} fits one perturbation to all images"
    count = len(protocol.indices)
    if loaded.settings.time_limit:
        raise InputError(
            f"{reason}, and --time-limit attacks them in rounds. Give --samples in its place."
        )
    if count > (most := slice_size(loaded)):
        raise InputError(
            f"{reason}, and one search holds at most {most:,} of the {count:,} images of "
            f"{protocol.name}. Give --samples {most}."
        )
    if any(cut < count for cut in protocol.cuts):
        raise InputError(
            f"{reason}, and an earlier --time-limit split this run into rounds. Give --out "
            "another folder."
        )
