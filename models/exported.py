"""Loading a `.pt2` file, which is a program that `torch.export.save` wrote.

Such an archive can hold pickles, compiled libraries and Python expressions. A file that would make
torch run any of them is refused.
"""

import io
import json
import re
import zipfile
from pathlib import Path
from typing import Any, Self

import torch
import torch.ao.quantization.fx._decomposed  # This registers the quantised operators.
from torch import Tensor
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_map, tree_map_only

from harness import DatasetInfo, InputError, ModelAdapter, ModelTraits
from harness.models.declarations import fixed_framing
from harness.toolkit import describe, resize

_SIZE_EXPRESSION = re.compile(r"(?:Symbol\('\w+'|[A-Z][A-Za-z]*+|[a-z]++=|[su]?\d++|[-+*/(), ])*")
"""torch evaluates size expressions with `sympify`. Those of a real export match this pattern."""


class Exported(ModelAdapter):
    """The adapter splits or pads any batch to a size that the program was exported for."""

    def __init__(self, dataset: DatasetInfo, content: bytes) -> None:
        super().__init__(dataset)
        self.content = content
        self._load(torch.device("cpu"))
        size = self._size_for(dataset.shape)
        if size == self.size:
            self.framing = fixed_framing(size)
        if size != dataset.shape[1:]:
            self.model_traits = ModelTraits(preprocessing="resized to {}×{}".format(*size))

    def forward(self, images: Tensor) -> Any:
        if images.device != self.device:  # The graph names devices too, so `.to` is not enough.
            weights = self.program.state_dict()
            self._load(images.device)
            self.__setstate__(weights)
        images = resize(images, self._size_for(images.shape))
        outputs = [self._run(batch) for batch in images.split(self.max_batch)]
        if _is_dict_per_image(outputs[0]):
            return [found for output in outputs for found in output]
        return tree_map(_concatenate, *outputs)

    def train(self, mode: bool = True) -> Self:
        """Do nothing, because the export fixed the mode and the program refuses to change it."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # The weights are pickled too, because --weights may have replaced those of the file.
        return type(self), (self.dataset, self.content), self.program.state_dict()

    def __setstate__(self, weights: dict[str, Tensor]) -> None:
        moved = {key: value.to(self.device) for key, value in weights.items()}
        self.program.load_state_dict(moved, assign=True)

    def _size_for(self, shape: tuple[int, ...]) -> tuple[int, int]:
        return self.size[0] or shape[-2], self.size[1] or shape[-1]

    def _run(self, batch: Tensor) -> Any:
        padding = batch[:1].expand(max(0, self.min_batch - len(batch)), -1, -1, -1)
        padded = torch.cat([batch, padding])

        def unpadded(output: Tensor) -> Tensor:
            if output.shape[:1] == padded.shape[:1]:
                return output[: len(batch)]
            return output[None] if len(padded) == 1 else output  # `squeeze` drops a batch of one.

        output = self.program(padded)
        if _is_dict_per_image(output):
            return output[: len(batch)]
        return tree_map_only(Tensor, unpadded, output)

    def _load(self, device: torch.device) -> None:
        exported = move_to_device_pass(torch.export.load(io.BytesIO(self.content)), device)
        inputs = exported.graph_signature.user_inputs
        image_input = next(node for node in exported.graph.nodes if node.name in inputs)
        batch, *image = image_input.meta["val"].shape
        fixed = [side if isinstance(side, int) else None for side in image]
        has_channels_first = len(fixed) == 3 and fixed[0] in (None, 1, 3, self.dataset.shape[0])
        self.size = (fixed[1], fixed[2]) if has_channels_first else (None, None)
        if isinstance(batch, int):
            self.min_batch = self.max_batch = batch
        else:
            allowed = exported.range_constraints[batch.node.expr]
            self.min_batch, self.max_batch = int(allowed.lower), int(min(allowed.upper, 2**20))
        # The guards are Python source from the file, so they must not be run.
        self.program = exported.module(check_guards=False).requires_grad_(False)
        self.device = device


def _is_dict_per_image(output: Any) -> bool:
    """Return whether this is a detector's output, whose tensors have a row for each box."""
    is_list = isinstance(output, list | tuple) and len(output) > 0
    return is_list and all(isinstance(found, dict) and "boxes" in found for found in output)


def _concatenate(*parts: Any) -> Any:
    return torch.cat(parts) if isinstance(parts[0], Tensor) and parts[0].ndim else parts[0]


def load_exported(dataset: DatasetInfo, path: Path) -> Exported:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename: archive.read(member) for member in archive.infolist()}
        if risky := [name for name, content in members.items() if _runs_code(name, content)]:
            raise InputError(
                f"{path} holds pickled or compiled code ({risky[0]}), which is never run. "
                "Export a model of plain tensors, or register it with --plugin."
            )
        return Exported(dataset, _archive_for_cpu(members))
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot load {path} ({describe(error)[:200]}). Save it with torch.export.save."
        ) from error


def _archive_for_cpu(members: dict[str, bytes]) -> bytes:
    """Change the archive's devices to the CPU, as `torch.export.load` has no `map_location`."""

    def on_cpu(node: dict[str, Any]) -> dict[str, Any]:
        return {"type": "cpu", "index": None} if node.keys() == {"type", "index"} else node

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            if name.endswith(".json"):
                content = json.dumps(json.loads(content, object_hook=on_cpu)).encode()
            elif content and name.endswith(".pt"):
                saved = io.BytesIO()
                torch.save(torch.load(io.BytesIO(content), "cpu", weights_only=True), saved)
                content = saved.getvalue()
            archive.writestr(name, content)
    return buffer.getvalue()


def _runs_code(name: str, content: bytes) -> bool:
    """Return whether `torch.export.load` would unpickle, evaluate or link this archive member."""
    name = name.lower()
    if any(word in name for word in ("aotinductor", "_obj_", "serialized_", ".pkl")):
        return True
    if name.endswith(".json") or ("/models/" in name and "/data/" not in name):
        return _asks_for_code(json.loads(content))
    if content and name.endswith(".pt"):
        try:
            torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except Exception:
            return True
    return False


def _asks_for_code(node: Any) -> bool:
    if isinstance(node, dict):
        if node.get("use_pickle") or not _SIZE_EXPRESSION.fullmatch(node.get("expr_str", "")):
            return True
        node = list(node.values())
    return isinstance(node, list) and any(map(_asks_for_code, node))
