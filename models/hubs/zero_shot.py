"""CLIP and SigLIP as zero-shot classifiers, which compare an image with a text for each class.

Several prompts are averaged in the embedding space, as in the CLIP paper
(https://arxiv.org/abs/2103.00020).
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from harness import DatasetInfo, Framing, InputError, ModelTraits
from harness.models.hubs.class_texts import ClassTexts
from harness.models.hubs.preprocessing import Preprocessing
from harness.models.hubs.pretrained import Pretrained
from harness.toolkit import InputSpec, import_extra

_ARCHITECTURES = {"clip": "CLIPModel", "siglip": "SiglipModel", "siglip2": "Siglip2Model"}
"""For each model type of transformers, this is the class that has both encoders and no head."""

_TEXTS_AT_ONCE = 64
"""We chose this batch size, so that a thousand classes need little memory."""

Tokens = Mapping[str, Tensor]
"""The text encoder's inputs for one prompt, with a row for each class."""


def is_clip_like(entries: Mapping[str, Any]) -> bool:
    """Return whether these entries of a config.json describe a CLIP-like model with no head."""
    whole = _ARCHITECTURES.get(entries.get("model_type", ""))
    if architectures := entries.get("architectures"):
        return whole in architectures
    return bool(whole) and "id2label" not in entries


def may_be_zero_shot(source: str, offline: bool) -> bool:
    """Return False if the config of a folder, or of a name on the hub, shows another model."""
    config_class = import_extra("transformers", "hf").PretrainedConfig
    try:
        return is_clip_like(config_class.get_config_dict(source, local_files_only=offline)[0])
    except Exception:  # Loading the model will meet the same error, and explain it.
        return True


def tokenise(title: str, texts: ClassTexts, tokenizer: Any, config: Any) -> list[Tokens]:
    """Return the tokens of each prompt, and refuse a text that the model cannot read to its end."""
    context = config.text_config.max_position_embeddings
    # SigLIP reads a text's embedding at the last position, so it needs the padding of its training.
    padding = {"padding": "max_length", "max_length": context}
    if config.model_type == "clip":
        padding = {"padding": "longest"}
    tokens: list[Tokens] = []
    for sentences in texts.by_prompt():
        for sentence, ids in zip(sentences, tokenizer(sentences)["input_ids"], strict=True):
            if len(ids) > context:
                raise InputError(
                    f"{title} reads at most {context} tokens, and {sentence[:80]!r} has {len(ids)} "
                    "in all. Shorten --prompt or the class's name."
                )
        batch = tokenizer(sentences, return_tensors="pt", **padding)
        tokens.append({key: batch[key] for key in ("input_ids", "attention_mask") if key in batch})
    return tokens


def same_text_notes(texts: ClassTexts, tokens: Sequence[Tokens]) -> tuple[str, ...]:
    """Return a note if two classes have the same tokens, as ImageNet's two cranes do."""
    first_with: dict[tuple[int, ...], int] = {}
    for index, row in enumerate(torch.cat([batch["input_ids"] for batch in tokens], 1).tolist()):
        if (first := first_with.setdefault(tuple(row), index)) != index:
            return (
                f"reads the same text for the classes “{texts.names[first]}” and "
                f"“{texts.names[index]}”, so it cannot tell them apart. --classes renames them.",
            )
    return ()


class ZeroShotNetwork(nn.Module):
    """An image encoder, whose logits are scaled cosine similarities to fixed text embeddings.

    Args:
        model: transformers' whole model. Its text encoder is run here, and is not kept.
        texts: The texts of the classes.
        tokens: Their tokens, for each prompt.
    """

    text_embeddings: Tensor

    def __init__(self, model: Any, texts: ClassTexts, tokens: Sequence[Tokens]) -> None:
        super().__init__()
        self.vision_model = model.vision_model
        # SigLIP has a bias and no projections outside its encoders, and CLIP the reverse.
        self.visual_projection = getattr(model, "visual_projection", nn.Identity())
        self.logit_scale = model.logit_scale
        self.logit_bias = getattr(model, "logit_bias", 0.0)
        encoder = _TextEncoder(model).float().eval()
        # The embeddings' last bits depend on the machine. The state_dict, whose hash identifies
        # the model in a run's records, therefore holds a hash of all that decides them instead.
        self.register_buffer("text_embeddings", _mean_embeddings(encoder, tokens), persistent=False)
        self.register_buffer("text_hash", _text_hash(encoder, texts, tokens))

    def forward(
        self,
        pixel_values: Tensor,
        pixel_attention_mask: Tensor | None = None,
        spatial_shapes: Tensor | None = None,
    ) -> Tensor:
        """Return the logits. Only SigLIP 2's NaFlex, which takes patches, has the other inputs."""
        layout = () if spatial_shapes is None else (pixel_attention_mask, spatial_shapes)
        features = self.visual_projection(self.vision_model(pixel_values, *layout).pooler_output)
        similarities = normalize(features, dim=1) @ self.text_embeddings.T
        logits: Tensor = similarities * self.logit_scale.exp() + self.logit_bias
        return logits


class _TextEncoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.text_model = model.text_model
        self.projection = getattr(model, "text_projection", nn.Identity())

    def forward(self, **tokens: Tensor) -> Tensor:
        return normalize(self.projection(self.text_model(**tokens).pooler_output), dim=1)


@torch.no_grad()
def _mean_embeddings(encoder: _TextEncoder, tokens: Sequence[Tokens]) -> Tensor:
    """Return for each class the mean of its prompts' unit embeddings, scaled to unit length."""

    def embed(batch: Tokens) -> Tensor:
        starts = range(0, len(batch["input_ids"]), _TEXTS_AT_ONCE)
        parts = (
            {k: v[start : start + _TEXTS_AT_ONCE] for k, v in batch.items()} for start in starts
        )
        return torch.cat([encoder(**part) for part in parts])

    return normalize(torch.stack([embed(batch) for batch in tokens]).mean(0), dim=1)


def _text_hash(encoder: _TextEncoder, texts: ClassTexts, tokens: Sequence[Tokens]) -> Tensor:
    hashed = hashlib.sha256(json.dumps(texts.by_prompt()).encode())
    for tensor in (*encoder.parameters(), *(part for batch in tokens for part in batch.values())):
        hashed.update(tensor.detach().contiguous().numpy().data)
    return torch.tensor(list(hashed.digest()), dtype=torch.uint8)


class ZeroShot(Pretrained):
    """The adapter of a `ZeroShotNetwork`, which adds the prompts to what the report says of it."""

    def __init__(
        self,
        dataset: DatasetInfo,
        network: nn.Module,
        preprocessing: Preprocessing,
        texts: ClassTexts,
        notes: Sequence[str],
        patch_size: int | None,
    ) -> None:
        super().__init__(dataset, network, preprocessing, texts.names, notes, patch_size)
        self.texts = texts

    def apply_input_spec(self, spec: InputSpec, framing: Framing) -> "ZeroShot":
        """Return an adapter with this input. Its class names are those of the texts again."""
        preprocessing = super().apply_input_spec(spec, framing).preprocessing
        adapter = ZeroShot(
            self.dataset, self.network, preprocessing, self.texts, self.notes, self.patch_size
        )
        adapter._logits_path = self._logits_path
        adapter._low_precision = self._low_precision
        return adapter

    def traits_for(self, framing: Framing | None) -> ModelTraits:
        traits = super().traits_for(framing)
        return replace(traits, preprocessing=f"{traits.preprocessing}; {self.texts.describe()}")

    def start_training(self, images: int) -> None:
        """Refuse `harden`, whose weights would be no model that transformers can load."""
        raise InputError(
            "harden cannot train a zero-shot model, since it has no head of its own. Fine-tune it "
            "for your classes with AutoModelForImageClassification, and harden the result."
        )
