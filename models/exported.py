"""Programs saved by `torch.export.save`."""

import io
import json
import re
import zipfile
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.export.passes import move_to_device_pass

from harness.core.adapter import ModelAdapter
from harness.core.errors import InputError, describe
from harness.core.info import DatasetInfo
from harness.core.outputs import raw_scores

# torch hands size expressions to sympify, which evaluates them. Real ones are this plain.
_SIZE_EXPRESSION = re.compile(r"(?:Symbol\('\w+'|[A-Z][A-Za-z]*+|[a-z]++=|[su]?\d++|[-+*/(), ])*")


class Exported(ModelAdapter):
    """Fits any batch to the program, whether it was exported for one size or for a range."""

    def __init__(self, dataset: DatasetInfo, content: bytes) -> None:
        super().__init__(dataset)
        self.content = content
        self._load(torch.device("cpu"))

    def forward(self, images: Tensor) -> Any:
        if images.device != self.device:  # the graph names devices too, so `.to` is not enough
            self._load(images.device)
        scores = []
        for batch in images.split(self.largest):
            padding = batch[:1].expand(max(0, self.smallest - len(batch)), -1, -1, -1)
            padded = torch.cat([batch, padding])
            scores.append(raw_scores(self.program(padded), len(padded))[: len(batch)])
        return torch.cat(scores)

    def train(self, mode: bool = True) -> Self:
        """The mode was fixed on export, and the program refuses to change it."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.dataset, self.content)

    def _load(self, device: torch.device) -> None:
        exported = move_to_device_pass(torch.export.load(io.BytesIO(self.content)), device)
        inputs = exported.graph_signature.user_inputs
        size = (
            next(node for node in exported.graph.nodes if node.name in inputs).meta["val"].shape[0]
        )
        if isinstance(size, int):
            self.smallest = self.largest = size
        else:
            allowed = exported.range_constraints[size.node.expr]
            self.smallest, self.largest = int(allowed.lower), int(min(allowed.upper, 2**20))
        # The guards are Python source held in the file.
        self.program = exported.module(check_guards=False).requires_grad_(False)
        self.device = device


def load_exported(path: Path, dataset: DatasetInfo) -> Exported:
    try:
        content = path.read_bytes()
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = archive.infolist()
            if risky := [m.filename for m in members if _runs_code(m.filename, archive.read(m))]:
                raise InputError(
                    f"{path} holds pickled or compiled code ({risky[0]}), which is never run. "
                    "Export a model of plain tensors, or register it with --plugin."
                )
        return Exported(dataset, content)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot load {path} ({describe(error)[:200]}). Save it with torch.export.save."
        ) from error


def _runs_code(name: str, content: bytes) -> bool:
    """Whether `torch.export.load` would unpickle, evaluate or link this member of the archive."""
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
