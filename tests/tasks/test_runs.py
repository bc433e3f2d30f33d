"""The commands, the options and the report, on tasks other than classification."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import harness
from harness.analysis.results import select
from tests.support import ROOT, Wrapped, counts, json_counts, measure, record_files, results_json
from tests.tasks.known import (
    COLOURS,
    CellDetector,
    coloured_cells,
    linear_labels,
    per_pixel,
    robust_pixels,
    worst_label_logits,
)

pytestmark = pytest.mark.slow
PLUGIN = f"""
import runpy, harness
known = runpy.run_path({str(ROOT / "tests/tasks/known.py")!r}, run_name="known")

def cells(dataset, dimmed_by: float = 0.0):
    model = known["CellDetector"]()
    model.class_names = known["COLOURS"]
    model.register_forward_pre_hook(lambda _, inputs: inputs[0] - dimmed_by)
    return model

harness.register_model("cells", cells)
"""
RUN = "evaluate --plugin cells.py --dataset data/data.yaml"


def write_cells(count=12, names=COLOURS[::-1]):
    """Write the scenes in both formats, with the classes in the reverse of the model's order."""
    (images, truth), brightness = coloured_cells(count)
    Path("cells.py").write_text(PLUGIN)
    for folder in ("images", "labels"):
        Path("data", folder, "val").mkdir(parents=True)
    coco = {"images": [], "annotations": []}
    coco["categories"] = [{"id": 10 * i + 1, "name": name} for i, name in enumerate(names)]
    for number, (image, objects) in enumerate(zip(images, truth, strict=True)):
        name, (height, width) = f"{number:02}", image.shape[1:]
        levels = (image * 255).round().byte().permute(1, 2, 0).numpy()
        Image.fromarray(levels).save(f"data/images/val/{name}.png")
        coco["images"].append({"id": number, "file_name": f"{name}.png"})
        lines = []
        for (x, y, _, _), label in zip(
            objects["boxes"].tolist(), 2 - objects["labels"], strict=True
        ):
            lines.append(f"{label} {(x + 4) / width} {(y + 4) / height} {8 / width} {8 / height}")
            entry = {"image_id": number, "category_id": 10 * int(label) + 1, "bbox": [x, y, 8, 8]}
            coco["annotations"].append(entry | {"id": len(coco["annotations"])})
        Path(f"data/labels/val/{name}.txt").write_text("\n".join(lines))
    Path("data/data.yaml").write_text(f"val: images/val\nnames: {json.dumps(names)}")
    Path("data/val.json").write_text(json.dumps(coco))
    return brightness


def test_a_detector_gets_a_report_and_the_same_figures_from_both_formats(cli):
    brightness = write_cells()
    outcome = cli(f"{RUN} --models cells --eps 0.1 --out yolo")
    assert "robust recall" in outcome.out
    assert json_counts("yolo") == [(brightness >= 0.6).sum()]
    page = Path("yolo/report.html").read_text()
    for words in ("Attacked: finds", "data:image/jpeg", "Changed class", "faster-coco-eval"):
        assert words in page
    assert [*Path("yolo/figures").glob("gallery-*.pdf")]
    metrics = harness.load("yolo").metrics()
    assert metrics["images/cells/data"] == 12
    assert "robust_ap50/cells/data/linf/0.1" in metrics

    assert (
        cli(f"{RUN.replace('data.yaml', 'val.json')} --models cells --eps 0.1 --out coco")[0] == 0
    )
    figures = ["attack", "n", "correct", "map", "ap50", "vanished", "low"]
    yolo, coco = (pd.DataFrame(results_json(run)["robustness"]) for run in ("yolo", "coco"))
    pd.testing.assert_frame_equal(yolo[figures], coco[figures])


@pytest.mark.parametrize(
    ("make", "words"),
    [(linear_labels, ["Right where present", "Attacked: "]), (per_pixel, ["Truth: ", "IoU"])],
)
def test_the_report_under_several_threats_speaks_of_the_task(make, words):
    threats = ["linf:0.05", "l2:0.1", "gaussian_noise:1,2"]
    results = harness.evaluate(*make(count=6), threats=threats, out="run", quiet=True)
    page = results.report.read_text()
    assert all(word in page for word in words)
    assert "robust accuracy" not in page.partition("<script")[0].lower()
    linf, l2, *_, union = counts(results)
    assert 0 < union <= min(linf, l2)


def test_the_mean_over_corruptions_pools_the_pixels():
    results = measure(*per_pixel(count=3), threats="corruptions:1", preset="standard")
    *each, mean, overall = select(results.robustness, attack="worst-case").to_dict("records")
    assert len(each) == 15
    for name in ("accuracy", "miou"):
        assert mean[name] == overall[name] == pytest.approx(np.mean([row[name] for row in each]))


@pytest.mark.usefixtures("without_figures")
def test_a_run_resumes_and_extends_also_on_workers_and_in_rounds(cli):
    brightness = write_cells(6)
    command = f"{RUN} --models cells --out run"
    assert cli(f"{command} --eps 0.1 --time-limit 5m").status == 0
    files = record_files("run")
    assert cli("evaluate --config run/config.toml --out run").status == 0
    assert record_files("run") == files
    assert cli(f"{command} --eps 0.1 0.2 --workers 2").status == 0
    assert files.items() <= record_files("run").items()
    assert json_counts("run") == [(brightness - eps >= 0.5).sum() for eps in (0.1, 0.2)]
    cli(f"{command} --eps 0.1 0.2 --score-threshold 0.7").refused("--score-threshold is not set")


@pytest.mark.usefixtures("without_figures")
def test_compare_and_gate_count_objects(cli):
    brightness = write_cells(40)
    for name, model in {"old": "cells", "new": "cells:dimmed_by=0.1"}.items():
        assert cli(f"{RUN} --models {model} --attacks pgd:steps=10 --eps 0.05 --out {name}")[0] == 0
    assert "Recall, A" in cli("compare old new --csv table.csv").out
    row = pd.read_csv("table.csv").iloc[-1]
    assert (row["n"], row["images"]) == (60, 40)
    assert row["difference"] == pytest.approx(
        (brightness >= 0.65).mean() - (brightness >= 0.55).mean()
    )
    assert cli("gate old --baseline old --min-accuracy 0.5").status == 0
    failed = cli("gate new --baseline old")
    assert failed.status == 1
    assert "of 60 objects" in failed.out


def test_check_and_dry_run_serve_a_detector(cli):
    write_cells(6)
    assert "ok    clean recall" in cli(f"{RUN.replace('evaluate', 'check')} --models cells").out
    assert "short-multi-loss" in cli(f"{RUN} --models cells --dry-run").out


def test_robust_accuracy_is_the_share_of_pixels():
    model, data = per_pixel(count=4)
    expected = robust_pixels(model, *data, 0.1) / int((data[1] != 255).sum())
    assert harness.robust_accuracy(model, data, eps=0.1) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--certify", "--certify works only for classification"),
        ("--detectors squeezing", "--detectors works only"),
        ("--target 1", "--target works only"),
        ("--preset paper", "--preset paper works only"),
        ("--threats rotation:5", "'rotation' does not work for detection"),
        ("--threats translation:2 --attacks pgd", "'translation' does not work for detection"),
        ("--threats l0:3", "'l0' does not work for detection"),
        ("--attacks apgd", "'apgd' works only for classification"),
        ("--ignore-value 0", "--ignore-value is for segmentation"),
        ("--models cnn", "only classifiers are trained"),
    ],
)
def test_what_a_task_cannot_do_is_refused_in_one_line(cli, options, words):
    write_cells(3)
    outcome = cli(f"{RUN} {options}", *([] if "--models" in options else ["--models", "cells"]))
    outcome.refused(words)
    assert len(outcome.err.strip().splitlines()) == 1


def test_harden_and_black_boxes_are_refused(cli):
    write_cells(3)
    cli(f"{RUN.replace('evaluate', 'harden')} --models cells").refused("only for classification")
    with pytest.raises(harness.InputError, match="black boxes are attacked only as classifiers"):
        harness.evaluate(lambda images: images[:, 0, 0], linear_labels()[1], quiet=True)


def test_a_class_that_the_model_lacks_is_named_with_its_file(cli):
    write_cells(names=("blue", "green", "crimson"))
    cli(f"{RUN} --models cells").refused("labels/val/0", "'crimson', which cells lacks")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda network, x: network((x * 255).round() / 255), "gradient is zero"),
        (lambda network, x: network(x + torch.randn_like(x)), "answers vary"),
        (lambda network, x: 1.0 * (1e4 * network(x)).softmax(1), "exactly 0 or 1|gradient is zero"),
    ],
)
def test_a_segmenter_that_would_only_look_robust_is_refused(call, words):
    model, data = per_pixel(count=4)
    with pytest.raises(harness.ModelError, match=words):
        measure(Wrapped(model, call), data, preset="standard")


def test_a_detector_with_some_saturated_scores_is_refused():
    model = CellDetector()
    model.gain.data.fill_(100)
    with pytest.raises(harness.ModelError, match="exactly 0 or 1"):
        measure(model, coloured_cells()[0], preset="standard")


def test_a_detector_that_numbers_its_classes_otherwise_gets_a_warning_and_no_rank():
    def shifted(network, images):
        return [found | {"labels": found["labels"] + 1} for found in network(images)]

    models = {"right": CellDetector(), "shifted": Wrapped(CellDetector(), shifted)}
    results = measure(models, coloured_cells()[0], attacks="pgd:steps=2", eps=0.01)
    assert (
        "numbered its classes otherwise"
        in select(results.findings, model="shifted")["message"].item()
    )
    assert results.ranking["rank"].isna().tolist() == [False, True]


def test_the_model_settles_what_one_hot_labels_are_for():
    model, (images, _) = linear_labels(count=8)
    data = images, nn.functional.one_hot(torch.arange(8) % 4)
    assert measure(model, data, attacks="none").clean["n"].item() == 8
    model.problem_type = "multi_label_classification"
    assert measure(model, data, attacks="none").clean["n"].item() == 32


def test_labels_are_matched_by_name_and_others_are_not_scored():
    model, (images, truth) = linear_labels()
    np.savez("two.npz", x_test=images, y_test=truth[:, [3, 1]], class_names=["d", "b"])
    results = measure(model, "two.npz", attacks="none", classes=[*"abcd"])
    right = ((model(images) > 0) == truth).float().mean(0)
    assert results.classes["class"].tolist() == ["b", "d"]
    assert results.classes["clean_accuracy"].tolist() == pytest.approx(right[[1, 3]].tolist())


def test_a_plugins_attack_serves_any_task_if_it_says_so():
    class OneStep(harness.Attack):
        traits = harness.Traits(["gradients"], any_task=True)

        def perturb(self, task, eps):
            step = task.threat.steepest(task.model.gradient(task.images, task.labels))
            return task.threat.project(task.images + eps * step, task.images, eps)

    harness.register_attack("one-step", OneStep)
    model, data = per_pixel(classes=2)
    assert counts(measure(model, data, attacks="one-step", eps=0.1)) == [
        robust_pixels(model, *data, 0.1)
    ]


def test_a_multi_label_model_has_the_threshold_that_is_given():
    model, (images, truth) = linear_labels()
    results = measure(model, (images, truth), attacks="pgd", eps=0.02, score_threshold=0.8)
    assert results.clean["correct"].item() == ((model(images).sigmoid() > 0.8) == truth).sum()
    worst = worst_label_logits(model, images, truth, 0.02)
    assert counts(results) == [((worst.sigmoid() > 0.8) == truth).sum()]


def test_runs_with_other_score_thresholds_are_not_compared(cli):
    for out, threshold in {"a": None, "b": 0.05}.items():
        data = coloured_cells(3)[0]
        measure(CellDetector(), data, attacks="none", score_threshold=threshold, out=out)
    cli("compare a b").refused("score thresholds differ")


def test_clean_figures_need_no_gradient():
    model, data = per_pixel(count=4)
    rounding = Wrapped(model, lambda network, x: network((x * 255).round() / 255))
    assert measure(rounding, data, attacks="none").clean["accuracy"].item() > 0.8


@pytest.mark.parametrize(
    ("classes", "outputs"),
    [(None, [1, 2, 3]), (COLOURS, [3, 2, 1]), (("background", *COLOURS), [3, 2, 1])],
)
def test_torchvisions_class_0_is_left_for_the_background(classes, outputs):
    write_cells(3)
    model = small_rcnn(4)
    results = measure(model, "data/data.yaml", attacks="none", classes=classes)
    names = results.manifest.entries[0].class_names
    assert [names.index(colour) for colour in COLOURS[::-1]] == outputs


def test_an_object_of_the_background_class_is_refused():
    write_cells(6)
    with pytest.raises(harness.InputError, match="its background, which it never reports"):
        measure(small_rcnn(3), "data/data.yaml", attacks="none")


def small_rcnn(classes):
    from torchvision.models.detection import FasterRCNN, rpn

    backbone = nn.Conv2d(3, 4, 4, 4)
    backbone.out_channels = 4
    anchors = rpn.AnchorGenerator(((8,),), ((1.0,),))
    return FasterRCNN(backbone, classes, min_size=32, max_size=64, rpn_anchor_generator=anchors)
