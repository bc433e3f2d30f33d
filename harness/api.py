"""The Python entry points, `harness.evaluate` and `harness.load`."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, Never, TypeAlias, TypeVar

from numpy.typing import ArrayLike

from harness import pipeline
from harness.analysis.results import Results, analyse
from harness.config.settings import Settings
from harness.core.errors import InputError
from harness.loading.adapters.module import MODEL_KINDS, is_model
from harness.loading.run_inputs import UserObjects
from harness.records.folder import RunFolder
from harness.runtime.environment import isolated
from harness.runtime.journal import Journal
from harness.runtime.progress import Messenger

Kind = TypeVar("Kind", bound=Settings)
Value = TypeVar("Value")
Names = str | Sequence[str]
FilePath = str | os.PathLike[str]
ByName: TypeAlias = Value | Mapping[str, Value] | Sequence[str]
"""One value for all, a dict of values by name, or a list of texts of the form "NAME=VALUE"."""


def evaluate(
    models: Any = None,
    dataset: Any = None,
    *,
    task: Literal["classification", "multi-label", "segmentation", "detection"] | None = None,
    weights: ByName[FilePath | Sequence[FilePath]] | None = None,
    eps: float | str | Sequence[float | str] | ArrayLike | None = None,
    threats: Names | None = None,
    attacks: Names | None = None,
    certify: bool | Names = False,
    samples: int | None = None,
    time_limit: float | str | timedelta | None = None,
    quick: bool = False,
    out: FilePath | None = None,
    quiet: bool = False,
    preset: Literal["standard", "paper"] | None = None,
    norm: Literal["linf", "l2"] | None = None,
    eps_units: Literal["pixel", "normalized"] | None = None,
    target: int | str | None = None,
    universal: bool = False,
    full_budget: bool = False,
    surrogate: Any = None,
    draws: int | None = None,
    max_queries: int | None = None,
    detectors: Names | None = None,
    ood: FilePath | None = None,
    no_detection: bool = False,
    plugin: FilePath | Sequence[FilePath] | None = None,
    weights_key: ByName[str | int] | None = None,
    hardened: FilePath | None = None,
    head_activation: ByName[str] | None = None,
    logits: ByName[str | int] | None = None,
    classes: FilePath | Sequence[str] | None = None,
    prompt: Names | None = None,
    score_threshold: float | None = None,
    transform: Any = None,
    mean: ByName[ArrayLike] | None = None,
    std: ByName[ArrayLike] | None = None,
    image_size: ByName[int] | None = None,
    resize: ByName[str] | None = None,
    channel_order: ByName[Literal["rgb", "bgr"]] | None = None,
    transparency: ByName[Literal["white", "drop"]] | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    ignore_value: int | None = None,
    class_order: Literal["number", "text"] | None = None,
    layout: Literal["nchw", "nhwc"] | None = None,
    channels: Literal[1, 3] | None = None,
    white_level: int | None = None,
    epochs: int | None = None,
    seeds: ByName[int] | None = None,
    seed: int = 0,
    device: str | None = None,
    batch_size: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    fresh: bool = False,
    save_adversarial: bool = False,
    offline: bool = False,
    **misspelt: Never,
) -> Results:
    """Attack models on a data set, write the report, and return the results as tables.

    A model that needs training is trained first. The arguments are the flags of
    `advharness evaluate`, and None always stands for the default. An argument that describes a
    model, such as `weights` or `mean`, takes one value for all models or a dict by model name.

    Args:
        models: A name, a model, a list of these, or a dict from names to models. A name is one
            from `advharness list`, an ID such as "timm:resnet18", or the path of an `.onnx` or
            `.pt2` file or of a saved folder. A model is a `torch.nn.Module`, a scikit-learn
            classifier, or a function from a NumPy batch to scores or labels. Modules are copied,
            so yours keep their mode, device and weights. The default is "kcn" and "capsnet".
        dataset: A name or a path, or a list of these; `(images, labels)`; a torch or Hugging Face
            `Dataset`; a `DataLoader`; a dict with such data under "test" and "train"; or a
            `DatasetDict`. Two paths of `.npy` files are images and labels. The default is "mnist".
        task: What the models do. It is needed only where neither the data nor the model says.
        weights: The checkpoint to load into a model. A pattern such as "ckpt/*.pt", or several
            files, gives a series.
        eps: The budgets, such as `0.1` or `["4/255", "8/255"]`, for images in [0, 1]. By default
            the threat model chooses them, and more are added where a model breaks.
        threats: Threat models with optional budgets, such as `["linf:8/255", "l2"]`. This
            argument replaces `eps` and `norm`.
        attacks: Run only these attacks, such as `["apgd", "pgd:steps=20"]`. Add "standard" to
            run the preset too.
        certify: Also compute certified accuracy, by "linear", "solver" or "smoothing". True
            stands for the first two.
        samples: The number of test images, which are chosen at random.
        time_limit: Evaluate as many images as fit in this time: seconds, or text such as "10m".
        quick: Train briefly and use few images, to try things out.
        out: The run folder. Repeat the call to resume. The default is a new folder in `runs/`.
        quiet: Print no progress.
        preset: "standard" runs the strong attacks, and is the default. "paper" runs only FGSM,
            as the Kernelized Capsule Networks paper does.
        norm: The norm of `eps`. The default is "linf".
        eps_units: Whether budgets are in pixel values or in standard deviations of the data.
        target: Run targeted attacks, towards the class with this name or index. "random" chooses
            a wrong class for each image.
        universal: Fit one perturbation or patch on training images, and apply it to all test
            images.
        full_budget: Make attacks use the whole budget, even after an image is misclassified.
        surrogate: The model on which transfer attacks are computed, in any form that `models`
            takes. Several form an ensemble. The default is "cnn".
        draws: The number of passes that each attack step averages on a random model.
        max_queries: The most images to send to each black-box model, for each data set.
        detectors: The detectors to add to every model: "squeezing", "mahalanobis" or both.
        ood: The name or path of out-of-distribution data that the detection signals should flag.
        no_detection: Do not score detection signals, so that attacks can stop early.
        plugin: Python files or modules that register your own models, attacks or threats.
        weights_key: Which weights to take from a checkpoint that holds several.
        hardened: The weights that `harden` made of one of the models, to compare with it.
        head_activation: The activation between the layers of a fine-tuned head, such as "relu".
        logits: The index or key of the output that holds the logits.
        classes: The model's class names in the order of its outputs, or a file that lists them.
        prompt: Classify with a CLIP-like model by this text, such as "a photo of a {}", where {}
            stands for a class name. Several are averaged.
        score_threshold: The lowest score at which a model reports an object or a label. The
            default is 0.5, or 0.25 for YOLO.
        transform: Your torchvision evaluation transform. Its resizing and cropping are applied to
            image files, and its normalisation goes inside the model.
        mean: The mean to subtract from the images: one value, or one for each channel.
        std: The standard deviation to divide the images by, after `mean`.
        image_size: The side of the square images that the model takes.
        resize: How image files are brought to that size: "stretch", "crop", or "crop:0.875".
        channel_order: The order of the colour channels that the model expects.
        transparency: Whether transparent images are put on white or lose their alpha channel.
        label_column: The column of a table that holds the labels.
        split_column: "NAME" or "NAME=VALUE" for the column that marks a table's test rows.
            "none" uses every row.
        ignore_value: A value in segmentation masks that is not scored, as 255 is not.
        class_order: Whether numbered classes are sorted by value, or as text like `ImageFolder`.
        layout: The order of the axes of image arrays, if their shape does not show it.
        channels: Read the images as grey (1) or as colour (3).
        white_level: The value of white in images with more than 8 bits, such as 4095.
        epochs: The number of training epochs. By default each model's recipe sets it.
        seeds: How many times to train each model. A dict gives the number by data set.
        seed: The seed of training, sampling and attacks.
        device: A device such as "cpu" or "cuda:1". The default is a GPU if there is one.
        batch_size: The number of images in one pass. It is halved if memory runs out.
        workers: Start a local Dask cluster with this many workers.
        scheduler: The address of an existing Dask cluster to use.
        fresh: Do not reuse stored records or cached weights.
        save_adversarial: Save the adversarial images, for `Results.adversarial`.
        offline: Download nothing.
        **misspelt: Any other keyword is refused, with the nearest correct spelling.

    Returns:
        The results as pandas tables, with the path of the HTML report in `report`.

    Raises:
        InputError: The input is bad. The message names the cause and the fix.
        ModelError: Every model failed. When only some do, the findings say so.

    Examples:
        Attack your own module at two budgets:

        >>> results = harness.evaluate(net, (images, labels), eps=["4/255", "8/255"])
        >>> results.robustness

        Give a fine-tuned checkpoint ten minutes on a folder of images:

        >>> harness.evaluate("timm:resnet18", "photos/", weights="best.pt", time_limit="10m")

        Compare two models under two threat models, with certificates:

        >>> harness.evaluate(
        ...     {"plain": net, "robust": other}, "mnist", threats=["linf:0.1", "l2:1"], certify=True
        ... )
    """
    options = dict(locals())  # At this point the only local names are the arguments.
    for name in ("quiet", "misspelt"):
        del options[name]
    with isolated():
        settings, objects = read_arguments(Settings, options | misspelt)
        return pipeline.run(settings, Journal(Messenger(quiet)), objects)


def load(run: FilePath) -> Results:
    """Return the results of a stored run, computed from its records. No model is loaded.

    Raises:
        InputError: The folder holds no finished run.
    """
    return analyse(RunFolder(os.fspath(run)))


def read_arguments(kind: type[Kind], arguments: Mapping[str, Any]) -> tuple[Kind, UserObjects]:
    """Split a call's arguments into settings, and the Python objects that stand for names."""
    options, modules = dict(arguments), dict[str, Any]()
    transform = options.pop("transform", None)
    try:
        for name in ("models", "surrogate"):
            options[name] = _name_models(options.get(name), modules)
        options["dataset"], data = split_dataset(options["dataset"])
        return kind.read(options), UserObjects(modules, data, transform)
    except Exception:
        # No gate may pass on earlier results in the folder of a call that was refused.
        if (out := options.get("out")) and isinstance(out, str | os.PathLike):
            RunFolder(os.fspath(out)).mark_outdated()
        raise


def _name_models(given: Any, modules: dict[str, Any]) -> list[Any] | None:
    """Return a name for each given model, and add the model objects to `modules` by those names."""

    def add(model: Any, name: str) -> str:
        unique = stem = name or _default_name(model)
        while unique in modules:
            unique = f"{stem}-{len(modules) + 1}"
        modules[unique] = model
        return unique

    if given is None:
        return None
    if isinstance(given, Mapping):
        for name, model in given.items():
            if not is_model(model):
                raise InputError(f"'{name}' is not {MODEL_KINDS}. Pass names in a list.")
        return [add(model, str(name)) for name, model in given.items()]
    items = given if isinstance(given, list | tuple) else [given]
    return [add(item, "") if is_model(item) else item for item in items]


def _default_name(model: object) -> str:
    return model.__name__.strip("<>") if inspect.isroutine(model) else type(model).__name__


def split_dataset(dataset: Any) -> tuple[Sequence[Any] | None, Any]:
    """Return either the names and paths of data sets, or the data itself. The other is None."""
    parts = dataset if isinstance(dataset, list | tuple) else [dataset]
    if all(isinstance(part, str | os.PathLike) for part in parts):
        return parts, None
    if isinstance(dataset, list) and len(dataset) == 2 and hasattr(dataset[0], "shape"):
        return None, tuple(dataset)  # A DataLoader gives its batches as lists.
    return None, dataset
