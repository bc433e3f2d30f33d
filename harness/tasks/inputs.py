"""The contract by which a task reads its data and its models."""

from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any, ClassVar

from harness.core.adapter import ModelAdapter
from harness.core.input_spec import InputSpec
from harness.data.loader import Loader
from harness.data.splits import Dataset


class Claim(IntEnum):
    """How sure a task is that some data is meant for it."""

    NO = 0
    MAYBE = 1
    """The data could be for classification too, as one-hot labels could. The model decides."""
    YES = 2


class TaskInputs:
    """A `source` of data is a name or a path as text, a `FileGroup`, or a Python object."""

    options: ClassVar[tuple[str, ...]] = ()
    """The fields of `Settings` that only this task takes."""
    loaders: ClassVar[Mapping[str, Callable[..., ModelAdapter]]] = {}
    """The factories that replace the classifiers' for patterns such as "hf:*" and "*.onnx"."""
    keeps_whole_images: ClassVar[bool] = False
    """Whether images are attacked at their own sizes, and `adapt` does all preprocessing."""

    def claim(self, source: Any, loader: Loader) -> Claim:
        """Say whether this data is for the task. This takes a quick look, and raises nothing."""
        return Claim.NO

    def read(self, source: Any, loader: Loader) -> Dataset:
        """Read the data, or raise `InputError`."""
        raise NotImplementedError

    def adapt(self, bare: ModelAdapter, spec: InputSpec) -> ModelAdapter:
        """Return an adapter that takes whole images of any size, and answers in their pixels.

        It shares the weights of `bare`, which is left as it is. Only a task that
        `keeps_whole_images` defines this.
        """
        raise NotImplementedError
