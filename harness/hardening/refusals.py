"""Refusing, before any training, the models, data and threats that cannot be hardened."""

from torch import Tensor

from harness.config.settings import NOT_FOR_HARDEN, HardenSettings, flag
from harness.core.errors import InputError, NotCovered
from harness.hardening.adversary import Adversary
from harness.hardening.interval_bounds import worst_logits
from harness.loading.loaded_model import LoadedModel
from harness.loading.run_inputs import RunInputs
from harness.protocol.data_protocol import Sweep
from harness.records.folder import RunFolder
from harness.records.hardening import HARDENING_FILES
from harness.threats.linf import Linf
from harness.toolkit import Enumerable
from harness.training.inner_attack import SEARCHABLE

_FEWEST_TRAINING_IMAGES = 10
"""A fifth of the images is held out, and we want at least two in that part."""
_USE_THE_ORIGINAL = "Harden the torch model that it was made from, and convert the result again."


def check_settings(settings: HardenSettings) -> None:
    if not settings.models:
        raise InputError("harden needs a model. Name one, as in --models cnn.")
    # The evaluation's own config says `standard`, and may be given to harden.
    given = settings.given().keys() - ({"preset"} if settings.preset == "standard" else set())
    for name in sorted(given & set(NOT_FOR_HARDEN)):
        raise InputError(f"harden takes no {flag(name)}. Remove it, and give it to evaluate later.")


def check_inputs(inputs: RunInputs, folder: RunFolder | None) -> None:
    """Refuse what shows without building the model."""
    source, *others = inputs.sources
    if not inputs.settings.scoring.has_one_class:
        raise InputError(f"harden works only for classification, not {inputs.settings.task}.")
    if source.series:
        raise InputError("harden starts from one checkpoint. Give --weights one file.")
    if others or len(inputs.protocols) > 1:
        raise InputError(
            "harden takes one model and one data set. Run it once for each, with its own --out."
        )
    if source.file:
        raise InputError(
            f"{source.file} is an export, which cannot be trained. {_USE_THE_ORIGINAL}"
        )
    written = {(folder.path / name).resolve() for name in HARDENING_FILES} if folder else set()
    for path in filter(None, (source.weights, source.folder)):
        if written & {path.resolve(), path.resolve().parent}:
            raise InputError(f"harden would replace {path}, its own input. Give another --out.")
    data = inputs.protocols[0].data
    if (count := len(data.train or ())) < _FEWEST_TRAINING_IMAGES:
        raise InputError(
            f"{data.info.name} has {count or 'no'} training images, and harden needs at least "
            f"{_FEWEST_TRAINING_IMAGES}, since it never learns from test images. Give a folder "
            "with train/ and test/, an .npz file with x_train and y_train, or from Python "
            '{"train": ..., "test": ...}.'
        )


def make_adversaries(inputs: RunInputs, *, is_certified: bool) -> list[Adversary]:
    """Return an adversary for each threat that has an attacker, at its largest budget."""
    sweeps = [sweep for sweep in inputs.protocols[0].sweeps if sweep.threat.adversarial]
    if not sweeps:
        raise InputError(
            "harden needs a threat with an attacker, such as --threats linf:8/255. Corruptions are "
            "only evaluated, since training on them would spoil them as a test."
        )
    if is_certified and [type(sweep.threat) for sweep in sweeps] != [Linf]:
        raise InputError(
            "--method certified trains against linf alone. Give only that threat, or use --method "
            "auto."
        )
    return [_adversary(inputs, sweep) for sweep in sweeps]


def _adversary(inputs: RunInputs, sweep: Sweep) -> Adversary:
    threat, eps = sweep.threat, sweep.budgets[-1]
    if not eps:
        raise InputError(f"There is nothing to harden against at {threat.name}:0. Give a budget.")
    if isinstance(threat, SEARCHABLE):
        return Adversary(threat, eps)
    for attack in inputs.requested_under(threat):
        if not (attack.traits.uses("surrogate") or attack.traits.uses("signals")):
            return Adversary(threat, eps, attack.attack)
    raise InputError(
        f"The threat '{threat.name}' has no attack to train with. Name one in its `attacks`."
    )


def check_model(loaded: LoadedModel, adversaries: list[Adversary], *, is_certified: bool) -> None:
    """Refuse a model that cannot be trained. It must have been probed."""
    name, adapter, diagnosis = loaded.name, loaded.built.adapter, loaded.diagnosis
    if diagnosis.stand_in:
        raise InputError(f"{name} is quantised, so it cannot be trained. {_USE_THE_ORIGINAL}")
    if loaded.is_black_box or next(adapter.parameters(), None) is None:
        raise InputError(f"{name} has no torch weights to train. Give a torch.nn.Module.")
    for key, value in adapter.state_dict().items():
        if not isinstance(value, Tensor):
            raise InputError(
                f"The state_dict of {name} holds more than tensors ({key}), which a safetensors "
                "file cannot store. Keep that state in a buffer."
            )
    if is_certified:
        _require_bounds(loaded, adversaries[0])
    elif diagnosis.lacks_gradients and not all(
        isinstance(adversary.threat, Enumerable) for adversary in adversaries
    ):
        raise InputError(
            f"The gradients of {name} are zero or unusable, so training could not attack it. Wrap "
            "the step that breaks them in harness.bpda, or harden the network behind that step."
        )


def _require_bounds(loaded: LoadedModel, adversary: Adversary) -> None:
    assert isinstance(adversary.threat, Linf)
    try:
        _ = loaded.network  # Training would be wasted on a model that no certifier can read.
        worst_logits(loaded.model, adversary.threat, *loaded.labelled_probe_images(), adversary.eps)
    except NotCovered as cause:
        raise InputError(
            f"--method certified cannot train {loaded.name}, as {cause}. Use --method auto."
        ) from cause
