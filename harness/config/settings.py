"""The options of a run. One table serves the command line, config files and Python."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from harness.config import readers
from harness.config.budgets import parse_budgets, require_few_budgets
from harness.config.channel_values import read_channel_values
from harness.config.readers import RANDOM_TARGET as RANDOM_TARGET
from harness.config.readers import Reader, by_name, integer, one_of
from harness.core.errors import InputError, suggest
from harness.core.input_spec import ACTIVATIONS
from harness.core.registry import canonical_name
from harness.core.task_names import TASKS, scoring_of

if TYPE_CHECKING:  # That module imports numpy, which `--help` must not wait for.
    from harness.core.scoring import Scoring

DEFAULT_SURROGATE = "cnn"
PRESETS = ("standard", "paper")


def _option(default: Any, read: Reader, metavar: str, help_text: str) -> Any:
    """Declare an option. `X...` as the metavar means one or more values, and `[X...]` any."""
    return field(default=default, metadata={"read": read, "metavar": metavar, "help": help_text})


def _switch(help_text: str) -> Any:
    """Declare an option that is off by default and takes no value on the command line."""
    return _option(False, readers.boolean, "", help_text)


@dataclass(frozen=True)
class Settings:
    """The checked options of a run.

    A new field also needs a group in `harness.cli.options` and an argument of `harness.evaluate`.
    Tests hold the three together.
    """

    models: tuple[str, ...] = _option(
        (),
        readers.names,
        "NAME...",
        "the models to use: names from `list`, timm:ID, hf:ID, torchvision:ID, FILE.onnx, "
        "FILE.pt2 or a saved folder (default: kcn capsnet)",
    )
    dataset: tuple[str, ...] = _option(
        (),
        readers.texts,
        "NAME_OR_PATH...",
        "a name from `list`, a folder of images, a CSV, .npz or Parquet file, or X.npy Y.npy "
        "(default: mnist)",
    )
    task: str | None = _option(
        None,
        one_of(*TASKS),
        "|".join(TASKS),
        "what the models do; needed only where neither the data nor the model says",
    )
    preset: str | None = _option(
        None,
        one_of(*PRESETS),
        "standard|paper",
        "standard runs the strong attacks (default); paper runs only FGSM, as the KCN paper does",
    )
    attacks: tuple[str, ...] = _option(
        (),
        readers.names,
        "NAME...",
        "run only these attacks, such as apgd pgd:steps=20; add standard to run the preset too",
    )
    eps: tuple[float, ...] = _option(
        (),
        readers.budgets,
        "E...",
        "the budgets, such as 0.1 or 8/255 (default for your model under linf: 2/255 4/255 8/255, "
        "or 0.1 0.3 for small grey images, and more if it needs them; with --preset paper or only "
        "--attacks, 31 budgets from 0 to 1 standard deviation)",
    )
    eps_units: str | None = _option(
        None,
        one_of("pixel", "normalized"),
        "pixel|normalized",
        "measure budgets in pixel values from 0 to 1 (default), or in standard deviations of the "
        "data",
    )
    norm: str = _option(
        "linf", one_of("linf", "l2"), "linf|l2", "the norm of --eps (default: linf)"
    )
    threats: tuple[str, ...] = _option(
        (),
        readers.threats,
        "NAME[:E,E]...",
        "threat models with optional budgets, such as linf:8/255 l2 rotation:10; replaces --eps "
        "and --norm",
    )
    target: str | None = _option(
        None,
        readers.target,
        "CLASS|random",
        "run targeted attacks, towards this class or towards a random wrong class for each image",
    )
    universal: bool = _switch(
        "fit one perturbation or patch on training images, and apply it to all test images"
    )
    full_budget: bool = _switch(
        "make attacks use the whole budget, even after an image is misclassified"
    )
    certify: bool | tuple[str, ...] = _option(
        (),
        readers.certifiers,
        "[METHOD...]",
        "also compute certified accuracy, by linear, solver or smoothing (default: linear solver)",
    )
    draws: int | None = _option(
        None,
        integer(2),
        "N",
        "average N passes in each attack step on a random model (default: 16)",
    )
    max_queries: int | None = _option(
        None, integer(1), "N", "send each black-box model at most N images for each data set"
    )
    samples: int | None = _option(None, integer(1), "N", "use N test images, chosen at random")
    time_limit: float | None = _option(
        None,
        readers.seconds,
        "TIME",
        "evaluate as many images as fit in this time, such as 90s, 10m or 2h",
    )
    surrogate: tuple[str, ...] = _option(
        (),
        readers.names,
        "NAME...",
        "the model on which transfer attacks are computed; several form an ensemble (default: cnn)",
    )
    ood: str | None = _option(
        None,
        readers.text,
        "DATASET",
        "also test whether the detection signals flag this out-of-distribution data",
    )
    detectors: tuple[str, ...] = _option(
        (),
        readers.detectors,
        "NAME...",
        "add these detectors to every model: squeezing, mahalanobis",
    )
    no_detection: bool = _switch("do not score detection signals, so that attacks can stop early")
    plugin: tuple[str, ...] = _option(
        (),
        readers.texts,
        "FILE_OR_MODULE...",
        "import this Python code, which registers your own models, attacks or threats",
    )
    weights: tuple[str, ...] = _option(
        (),
        readers.files_by_name,
        "[NAME=]FILE...",
        "load this checkpoint, or a series such as 'ckpt/*.pt'; put NAME= before it if there are "
        "several models",
    )
    hardened: str | None = _option(
        None,
        readers.text,
        "FILE",
        "compare a model with the weights that harden made of it, as NAME-hardened",
    )
    weights_key: tuple[str, ...] = _option(
        (),
        readers.keys_by_name,
        "[NAME=]KEY...",
        "which weights to take from a checkpoint that holds several",
    )
    mean: tuple[str, ...] = _option(
        (),
        partial(read_channel_values, "--mean"),
        "[NAME=]M...",
        "the mean to subtract from the images: one value, or one for each channel",
    )
    std: tuple[str, ...] = _option(
        (),
        partial(read_channel_values, "--std"),
        "[NAME=]S...",
        "the standard deviation to divide the images by, after --mean",
    )
    logits: tuple[str, ...] = _option(
        (),
        readers.keys_by_name,
        "[NAME=]KEY...",
        "which output holds the logits: an index from 0, or a key",
    )
    layout: str | None = _option(
        None,
        one_of("nchw", "nhwc"),
        "nchw|nhwc",
        "the order of the axes of image arrays, if their shape does not show it",
    )
    image_size: tuple[str, ...] = _option(
        (), by_name(integer(1)), "[NAME=]N...", "give the model N×N images"
    )
    resize: tuple[str, ...] = _option(
        (),
        by_name(readers.resize_mode),
        "[NAME=]stretch|crop[:SHARE]...",
        "stretch image files to the model's size, or crop their centre, as in crop:0.875",
    )
    channel_order: tuple[str, ...] = _option(
        (),
        by_name(one_of("rgb", "bgr")),
        "[NAME=]rgb|bgr...",
        "the order of the colour channels that the model expects",
    )
    transparency: tuple[str, ...] = _option(
        (),
        by_name(one_of("white", "drop")),
        "[NAME=]white|drop...",
        "put transparent images on white, or drop their alpha channel as ImageFolder does",
    )
    head_activation: tuple[str, ...] = _option(
        (),
        by_name(one_of(*ACTIVATIONS)),
        "[NAME=]ACTIVATION...",
        "the activation between the layers of a fine-tuned head, such as relu",
    )
    classes: tuple[str, ...] = _option(
        (),
        readers.class_names,
        "FILE_OR_NAME...",
        "the model's class names in the order of its outputs, or a file that lists them",
    )
    prompt: tuple[str, ...] = _option(
        (),
        readers.prompts,
        "TEXT...",
        "classify with a CLIP-like model by this text, such as 'a photo of a {}', where {} stands "
        "for a class name; several are averaged",
    )
    score_threshold: float | None = _option(
        None,
        readers.share,
        "S",
        "the lowest score at which a model reports an object or a label (default: 0.5, or 0.25 for "
        "YOLO)",
    )
    channels: int | None = _option(
        None,
        readers.channel_count,
        "1|3",
        "read the images as grey or as colour (default: as they are)",
    )
    white_level: int | None = _option(
        None, integer(1), "N", "the value of white in images with more than 8 bits, such as 4095"
    )
    label_column: str | None = _option(
        None, readers.text, "HEADER", "the column of a table that holds the labels"
    )
    split_column: str | None = _option(
        None,
        readers.text,
        "NAME[=VALUE]|none",
        "the column and value that mark a table's test rows; none uses every row",
    )
    ignore_value: int | None = _option(
        None, integer(0), "N", "a value in segmentation masks that is not scored, as 255 is not"
    )
    class_order: str | None = _option(
        None,
        one_of("number", "text"),
        "number|text",
        "sort numbered classes by value (default), or as text like ImageFolder: 0, 1, 10, 2",
    )
    out: str | None = _option(
        None,
        readers.text,
        "DIR",
        "the run folder; repeat the command to resume (default: a new folder in runs/)",
    )
    fresh: bool = _switch("do not reuse stored records or cached weights")
    save_adversarial: bool = _switch("save the adversarial images")
    workers: int | None = _option(
        None, integer(1), "N", "start a local Dask cluster with N workers"
    )
    scheduler: str | None = _option(
        None, readers.text, "ADDRESS", "use the Dask cluster at this address"
    )
    quick: bool = _switch("train briefly and use few images, to try things out")
    seed: int = _option(
        0, integer(0), "N", "the seed of training, sampling and attacks (default: 0)"
    )
    seeds: tuple[str, ...] = _option(
        (),
        by_name(integer(1)),
        "[DATASET=]N...",
        "train each model N times, and report the mean and the standard deviation",
    )
    epochs: int | None = _option(
        None, integer(1), "N", "train for N epochs (default: as the model's recipe says)"
    )
    batch_size: int | None = _option(
        None, integer(1), "N", "the number of images in one pass; it is halved if memory runs out"
    )
    device: str | None = _option(
        None, readers.text, "DEVICE", "such as cpu, cuda or cuda:1 (default: a GPU if there is one)"
    )
    offline: bool = _switch("download nothing")

    @classmethod
    def read(cls, values: Mapping[str, Any], origin: str = "") -> Self:
        """Check and convert raw values, where None stands for the default.

        `origin` is put before every error message, to name the config file at fault.
        """
        try:
            options = _separate_preset(_read_values(cls, values))
            settings = cls(**options)
            _refuse_conflicts(settings, options)
        except InputError as error:
            raise InputError(f"{origin}{error}") from error
        return settings

    @property
    def asked_threats(self) -> list[tuple[str, tuple[float, ...]]]:
        """Each threat's name and given budgets, from `--threats` or from `--norm` and `--eps`."""
        parts = (text.partition(":") for text in self.threats)
        asked = [(name.strip(), parse_budgets([text]) if text else ()) for name, _, text in parts]
        return asked or [(self.norm, self.eps)]

    @property
    def runs_preset(self) -> bool:
        """True unless attacks are named without a preset."""
        return not self.attacks or self.preset is not None

    @property
    def runs_standard(self) -> bool:
        return self.runs_preset and self.preset != "paper"

    @property
    def scoring(self) -> "Scoring":
        return scoring_of(self.task)

    @property
    def scores_signals(self) -> bool:
        """Whether detection signals are scored, which only a classifier's can be."""
        return self.scoring.has_one_class and not self.no_detection

    @property
    def common_image_size(self) -> int | None:
        """The `--image-size` that names no model. Image files are read at this size."""
        return next((int(text) for text in self.image_size if "=" not in text), None)

    @property
    def downloads_off(self) -> bool:
        return self.offline or os.environ.get("HARNESS_OFFLINE", "").lower() in ("1", "true", "yes")

    def given(self) -> dict[str, Any]:
        """Return the options that differ from their defaults, as a run stores them."""
        given = {
            option.name: getattr(self, option.name)
            for option in fields(self)
            if getattr(self, option.name) != option.default
        }
        # Config files and results.json hold a single size or surrogate without a list around it.
        if len(self.image_size) == 1 and self.common_image_size:
            given["image_size"] = self.common_image_size
        if len(self.surrogate) == 1:
            given["surrogate"] = self.surrogate[0]
        return given


@dataclass(frozen=True)
class HardenSettings(Settings):
    """The options of `harden`: two of its own, and some that mean more than to `evaluate`."""

    method: Literal["auto", "fast", "pgd", "trades", "certified"] = _option(
        "auto",
        one_of("auto", "fast", "pgd", "trades", "certified"),
        "auto|fast|pgd|trades|certified",
        "train against one attack step, against PGD, by TRADES, or on interval bounds (default: "
        "auto, which starts as fast, and turns to pgd if one step proves too weak)",
    )
    max_clean_loss: float | None = _option(
        None,
        readers.share,
        "SHARE",
        "lose at most this much clean accuracy on the validation images, such as 3%%",
    )
    models: tuple[str, ...] = _option(
        (),
        readers.names,
        "NAME...",
        "the one model to harden: a name from `list`, timm:ID, hf:ID, torchvision:ID or a saved "
        "folder",
    )
    weights: tuple[str, ...] = _option(
        (), readers.files_by_name, "FILE...", "start from this checkpoint"
    )
    eps: tuple[float, ...] = _option(
        (),
        readers.budgets,
        "E...",
        "the budgets to evaluate; training is for the largest (default under linf: 8/255, or 0.3 "
        "for small grey images)",
    )
    attacks: tuple[str, ...] = _option(
        (), readers.names, "NAME...", "evaluate with these attacks as well as with standard"
    )
    epochs: int | None = _option(
        None, integer(1), "N", "harden for N epochs (default: 15, or more for few images)"
    )
    time_limit: float | None = _option(
        None,
        readers.seconds,
        "TIME",
        "end within this time, such as 10m or 2h; training gets 70%%, and the attacks the rest",
    )
    fresh: bool = _switch("harden again, and do not reuse stored records or cached weights")


NOT_FOR_HARDEN = ("preset", "target", "seeds", "max_queries", "hardened", "universal")
"""`harden` judges one pair of white-box models, by the strong attacks with no target."""


def _read_values(kind: type[Settings], values: Mapping[str, Any]) -> dict[str, Any]:
    known = {option.name: option.metadata["read"] for option in fields(kind)}
    options = {}
    for name, value in values.items():
        if name not in known:
            raise InputError(f"Unknown option '{name}'. {suggest(name, known)}")
        try:
            if value is not None:
                options[name] = known[name](value)
        except InputError:
            raise
        except ValueError as wanted:
            raise InputError(f"{flag(name)} is {value!r}. Give {wanted}.") from wanted
    return options


def _separate_preset(options: dict[str, Any]) -> dict[str, Any]:
    """Turn `--attacks standard mine` into `--preset standard --attacks mine`."""
    attacks = options.get("attacks", ())
    presets = {name.lower() for name in attacks} & set(PRESETS)
    if not presets:
        return options
    preset = presets.pop()
    if presets or options.get("preset", preset) != preset:
        raise InputError("The presets standard and paper are both named. Give one.")
    others = tuple(name for name in attacks if name.lower() not in PRESETS)
    return options | {"preset": preset, "attacks": others}


def _refuse_conflicts(settings: Settings, given: Collection[str]) -> None:
    if settings.workers and settings.scheduler:
        raise InputError("--workers starts a cluster and --scheduler joins one. Give only one.")
    if settings.max_queries and (settings.workers or settings.scheduler):
        raise InputError("--max-queries is counted in one process, so it allows no workers.")
    if settings.max_queries and settings.time_limit:
        raise InputError(
            "--max-queries is shared among all the images, so those that --time-limit reaches "
            "would get too few. Give --samples in place of the time limit."
        )
    if settings.certify and settings.target is not None:
        raise InputError(
            "--certify proves that no wrong class can be reached, and --target looks for one "
            "class only. Run them apart."
        )
    if settings.detectors and settings.no_detection:
        raise InputError("--no-detection would skip --detectors. Give only one.")
    for name in ("norm", "eps"):
        if settings.threats and name in given:
            raise InputError(
                f"--threats stands for --norm and --eps together, so remove {flag(name)}. Give "
                "the budgets as in --threats linf:0.1,0.3."
            )
    # `--threats` may name one threat many times, each time with other budgets.
    require_few_budgets(
        {(name, eps) for name, budgets in settings.asked_threats for eps in budgets}
    )


def stored_surrogates(stored: Mapping[str, Any]) -> list[str]:
    """Return the names or paths of the surrogates, from the settings that a run has stored."""
    return readers.as_list(stored.get("surrogate", DEFAULT_SURROGATE))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def split_assignment(text: str) -> tuple[str, Path]:
    """Split `[NAME=]FILE` at the point that leaves an existing file.

    Both parts may contain `=`, as the name `capsnet:routing=1` and the file `epoch=3.pt` do. If no
    file exists, the text is split at its first `=`.
    """
    splits = [(text[:index], text[index + 1 :]) for index, sign in enumerate(text) if sign == "="]
    # Unlike Path, os.path raises no error for a text that is too long or has an unknown ~user.
    splits = [(name, os.path.expanduser(file)) for name, file in [("", text), *splits]]  # noqa: PTH111
    existing = (split for split in splits if os.path.isfile(split[1]))  # noqa: PTH113
    name, file = next(existing, splits[1] if "=" in text else splits[0])
    return name, Path(file)


def values_by_name(
    option: str, texts: Sequence[str], names: Collection[str], others: Collection[str] = ()
) -> dict[str, str]:
    """Return the values of a `[NAME=]VALUE...` option by name.

    A value without a name applies to all of `names`. The `others` get a value only by name.
    """
    known = {canonical_name(name): name for name in (*others, *names)}
    values: dict[str, str] = {}
    for text in texts:
        name, _, value = text.rpartition("=")
        if (name and canonical_name(name) not in known) or not known:
            fix = suggest(name, known.values()) if known else "Give --weights too."
            raise InputError(
                f"{flag(option)} {name or value} applies to no model of this run. {fix}"
            )
        if values.setdefault(known.get(canonical_name(name), ""), value) != value:
            raise InputError(
                f"{flag(option)} has two values for {name or 'the same thing'}. Give one."
            )
    shared = values.pop("", None)
    return values if shared is None else dict.fromkeys(names, shared) | values
