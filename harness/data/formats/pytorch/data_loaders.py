"""Reducing a torch `DataLoader` to the items of its Dataset that it draws."""

from itertools import chain, islice
from operator import index
from typing import Any

from torch.utils import data

from harness.core.errors import InputError
from harness.data.formats.pytorch import randomness
from harness.data.formats.pytorch.datasets import is_stream
from harness.data.limits import MAX_IMAGES

_EPOCHS_COMPARED = 3
"""A sampler must repeat its indices for this many epochs. We chose it; each costs one pass."""


def unwrap_loader(
    loader: data.DataLoader[Any], split: str, collate_is_harmless: bool = False
) -> tuple[Any, list[str]]:
    """Return the loader's items in the Dataset's order, which undoes shuffling, and notes."""
    dataset: Any = loader.dataset
    name = f"The {split} DataLoader"
    if is_stream(dataset) or not hasattr(dataset, "__len__"):
        return dataset, []  # `TorchSplit` refuses such a Dataset.
    if isinstance(dataset, data.IterableDataset):
        raise InputError(f"{name} iterates over its Dataset. Pass that, to be read by index.")
    _require_plain_batches(loader, name, collate_is_harmless)
    batches: Any = loader.batch_sampler
    is_standard = type(batches) is data.BatchSampler
    sampler = batches.sampler if is_standard else batches
    notes = []
    pool = _random_pool(sampler)
    if pool is None:
        indices = _indices_in_every_epoch(sampler, is_batched=not is_standard)
    elif split == "train":
        indices = pool
        notes.append(f"{name} draws its images at random. Training takes each once an epoch.")
    else:
        indices = None
    if indices is None or getattr(sampler, "num_replicas", 1) > 1:
        raise InputError(
            f"{name} has a {type(sampler).__name__}, which does not give the same images in every "
            "epoch and process. Pass its .dataset or a Subset of that, and use --samples for a "
            "random part."
        )
    if indices and not -len(dataset) <= indices[0] <= indices[-1] < len(dataset):
        raise InputError(
            f"{name} asks for the items {indices[0]} to {indices[-1]} of a Dataset that has "
            f"{len(dataset)}. Correct its sampler."
        )
    if split == "test" and is_standard and batches.drop_last and len(indices) % batches.batch_size:
        notes.append(f"{name} drops its last batch, but all {len(indices):,} images are used.")
    is_whole = indices == list(range(len(dataset)))
    return dataset if is_whole else data.Subset(dataset, indices), notes


def _require_plain_batches(
    loader: data.DataLoader[Any], name: str, collate_is_harmless: bool
) -> None:
    """Refuse code that sees whole batches, since it could make an image depend on others."""
    if loader.batch_sampler is None:
        raise InputError(
            f"{name} has batch_size=None, so its items may be whole batches. Give it a batch_size "
            "and a Dataset of single images."
        )
    is_own_class = type(loader).__iter__ is not data.DataLoader.__iter__
    if is_own_class or not (collate_is_harmless or loader.collate_fn is data.default_collate):
        overridden = "__iter__" if is_own_class else "collate_fn"
        raise InputError(
            f"{name} has its own {overridden}, which may change the images or labels. Move any "
            "such change into the Dataset's transform, and pass the Dataset, or a DataLoader "
            f"without that {overridden}."
        )


def _random_pool(sampler: Any) -> list[int] | None:
    """Return the indices that a sampler may draw, if it draws a random part of them."""
    if type(sampler) is data.WeightedRandomSampler:
        pool: list[int] = sampler.weights.nonzero().flatten().tolist()
    elif type(sampler) is data.RandomSampler:
        pool = list(range(len(sampler.data_source)))
    else:
        return None
    return pool if sampler.replacement or sampler.num_samples != len(pool) else None


def _indices_in_every_epoch(sampler: Any, is_batched: bool) -> list[int] | None:
    """Return the sorted indices if all epochs have the same. The generators keep their state."""
    generators = randomness.generators_of(sampler)
    epochs = []
    for seed in range(_EPOCHS_COMPARED):
        with randomness.seeded(generators, seed):
            drawn = chain.from_iterable(sampler) if is_batched else sampler
            try:
                epochs.append(sorted(map(index, islice(drawn, MAX_IMAGES + 1))))
            except TypeError as error:
                raise InputError(
                    "A DataLoader's sampler must give whole numbers. Pass a Dataset that is read "
                    "by index."
                ) from error
        if epochs[-1] != epochs[0] or len(epochs[0]) > MAX_IMAGES:
            return None
    return epochs[0]
