"""Compares the attacks on a detector and a segmenter with their peers', at equal passes.

python -m benchmarks.tasks --coco FOLDER/data.yaml [--work map detector segmenter]
"""

import argparse
import importlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from tabulate import tabulate

import harness
from benchmarks import digit_scenes, task_peers
from benchmarks.task_peers import DETR, DETR_SIDE
from harness.data.loader import Loader

Row = dict[str, Any]


def clean_map(coco: Path, images: int | None) -> Iterator[Row]:
    """Yield DETR's clean figures by advharness, and by its own processor with pycocotools."""
    results = _evaluate(f"hf:{DETR}", coco, attacks="none", samples=images)
    yield {"By": "advharness", **results.clean[["map", "ap50"]].iloc[0]}

    transformers = importlib.import_module("transformers")
    processor = transformers.AutoImageProcessor.from_pretrained(DETR)
    model = transformers.DetrForObjectDetection.from_pretrained(DETR).eval()
    names = importlib.import_module("yaml").safe_load(coco.read_text())["names"]
    objects, found = list[Row](), list[Row]()
    for number, file in enumerate(results.images["file"]):
        picture = Image.open(coco.parent / "images/val" / file).convert("RGB")
        labels = (coco.parent / "labels/val" / file).with_suffix(".txt")
        for label, *shares in map(
            str.split, labels.read_text().splitlines() if labels.exists() else ()
        ):
            x, y, width, height = (
                float(v) * side for v, side in zip(shares, picture.size * 2, strict=True)
            )
            entry = {"image_id": number, "category_id": model.config.label2id[names[int(label)]]}
            entry |= {"bbox": [x - width / 2, y - height / 2, width, height], "iscrowd": 0}
            objects.append(entry | {"id": len(objects) + 1, "area": width * height})
        with torch.no_grad():
            output = model(**processor(picture, return_tensors="pt"))
        (result,) = processor.post_process_object_detection(output, 0, [picture.size[::-1]])
        columns = (result[key].tolist() for key in ("boxes", "labels", "scores"))
        for (x1, y1, x2, y2), label, score in zip(*columns, strict=True):
            box = [x1, y1, x2 - x1, y2 - y1]
            found.append({"image_id": number, "category_id": label, "bbox": box, "score": score})
    truth = importlib.import_module("pycocotools.coco").COCO()
    truth.dataset = {
        "annotations": objects,
        "categories": [{"id": i} for i in range(91)],
        "info": {},
    }
    truth.dataset["images"] = [{"id": number} for number in range(len(results.images))]
    truth.createIndex()
    evaluation = importlib.import_module("pycocotools.cocoeval").COCOeval(
        truth, truth.loadRes(found), "bbox"
    )
    for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
        step()
    yield {"By": "its processor", "map": evaluation.stats[0], "ap50": evaluation.stats[1]}


def detector(coco: Path, images: int | None) -> Iterator[Row]:
    attacks = ["short-multi-loss", *(f"art-pgd:steps=10,step_share={s}" for s in (0.25, 0.5))]
    for eps in ("1/255", "4/255"):
        options = {"eps": eps, "samples": images or 16, "image_size": DETR_SIDE}
        yield from _by_attack(_evaluate(f"hf:{DETR}", coco, attacks=attacks, **options), "ap50")


def segmenter(_: Path, images: int | None) -> Iterator[Row]:
    mnist = Loader().load("mnist")
    assert mnist.train
    model = digit_scenes.train(mnist.train)
    data = digit_scenes.scenes(mnist.test, images or 100, seed=0)
    attacks = ["short-multi-loss", "multi-loss:steps=100,losses=1"]
    for steps, shares in {10: (0.25, 0.5), 100: (0.05, 0.25)}.items():
        attacks += [f"segpgd:steps={steps},step_share={share}" for share in shares]
        attacks.append(f"alma-prox:steps={steps}")
    for eps in (0.1, 0.2):
        yield from _by_attack(_evaluate(model, data, attacks=attacks, eps=eps), "miou")


def _evaluate(model: Any, data: Any, **options: Any) -> harness.Results:
    with tempfile.TemporaryDirectory() as folder:
        results = harness.evaluate(model, data, out=folder, quiet=True, **options)
        results.images  # noqa: B018  (This caches the table while its files exist.)
    return results


def _by_attack(results: harness.Results, metric: str) -> Iterator[Row]:
    columns: Sequence[str] = ("n", "correct", "accuracy", metric)
    yield {"attack": "clean", **results.clean[list(columns)].iloc[0]}
    for row in results.robustness.to_dict("records"):
        yield {name: row[name] for name in ("attack", "eps", *columns)}


def main() -> None:
    works = {"map": clean_map, "detector": detector, "segmenter": segmenter}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coco", type=Path, help="a data.yaml with images/val and labels/val")
    parser.add_argument("--work", nargs="+", choices=works, default=[*works])
    parser.add_argument("--images", type=int)
    arguments = parser.parse_args()
    task_peers.register()
    for work in arguments.work:
        print(
            tabulate([*works[work](arguments.coco, arguments.images)], "keys", "pipe"), flush=True
        )


if __name__ == "__main__":
    main()
