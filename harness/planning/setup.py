"""Everything that is checked and loaded before long work starts, so that bad input fails early."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from harness.config.settings import Settings, for_each_name, split_assignment
from harness.core.attack import Attack
from harness.core.errors import InputError, ModelError, PluginError, describe, suggest
from harness.core.info import DatasetInfo
from harness.core.registry import ATTACKS, MODELS, canonical_name
from harness.data.loading import Loader
from harness.data.splits import Dataset
from harness.planning.protocol import Protocol, protocol_for, requested_attacks
from harness.records.schema import RESERVED_ATTACKS
from harness.runtime.crashes import watched
from harness.runtime.environment import choose_device
from harness.runtime.plugins import load_plugins
from harness.runtime.progress import Messenger
from harness.subjects.building import Source, build, named_source, require_options
from harness.subjects.subject import Subject

DEFAULT_MODELS = ("kcn", "capsnet")
DEFAULT_SURROGATE = "cnn"
NO_ATTACK = "none"


@dataclass(frozen=True)
class Objects:
    """What Python callers pass in place of names."""

    modules: Mapping[str, nn.Module] = field(default_factory=dict)
    data: Any = None


@dataclass
class DatasetModels:
    """One data set with the models that are tested on it."""

    data: Dataset
    protocol: Protocol
    subjects: list[Subject] = field(default_factory=list)
    surrogate: Subject | None = None
    surrogate_failed: bool = False

    @property
    def everyone(self) -> list[Subject]:
        return list(dict.fromkeys(filter(None, [*self.subjects, self.surrogate])))


class Setup:
    def __init__(
        self,
        settings: Settings,
        messenger: Messenger,
        objects: Objects | None = None,
        *,
        debug: bool = False,
    ) -> None:
        self.settings, self.messenger, self.debug = settings, messenger, debug
        self.objects = objects or Objects()
        self.notes: list[str] = []
        self.failures: list[dict[str, str]] = []
        self._plugin_problems = load_plugins(settings.plugin)
        for problem in self._plugin_problems:
            self.note(problem)
        self.device = choose_device(settings.device)
        self.attacks = self._find_attacks()
        self.sources, self._surrogate = self._find_models()
        loader = Loader(
            settings.downloads_off,
            layout=settings.layout,
            image_size=settings.image_size,
            channels=settings.channels,
            white_level=settings.white_level,
            label_column=settings.label_column,
            class_order=settings.class_order,
        )
        self.arenas = self._load_data(loader)
        self.ood = loader.load(settings.ood) if settings.ood else None
        for note in self.ood.notes if self.ood else ():
            self.note(note)

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)
            self.messenger.say(message)

    def fail(self, model: str, dataset: str, error: BaseException, attack: str = "") -> None:
        if self.debug:
            raise error
        under = f" under {attack}" if attack else ""
        message = f"{model} failed{under}: {describe(error)}"
        self.failures.append(
            {"model": model, "dataset": dataset, "attack": attack, "message": message}
        )
        self.messenger.say(message)

    def attempt(self, model: str, dataset: str, action: Callable[[], object]) -> bool:
        """A model's failure is noted, and the others go on. Bad input and a full disk stop all."""
        try:
            watched((model, dataset), action)
        except InputError:
            raise
        except Exception as error:
            if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
                raise
            self.fail(model, dataset, error)
            return False
        return True

    def build_models(self, *, with_surrogate: bool = True) -> None:
        def add_model(source: Source, arena: DatasetModels) -> None:
            arena.subjects.append(self._subject(source, arena))

        def add_surrogate(arena: DatasetModels) -> None:
            arena.surrogate = self._surrogate_for(arena)

        for arena in self.arenas:
            data = arena.data.info.name
            failed = [
                source.name
                for source in self.sources
                if not self.attempt(source.name, data, partial(add_model, source, arena))
            ]
            if with_surrogate and any(a.family == "transfer" for a in self.attacks.values()):
                name = self._surrogate.name
                arena.surrogate_failed = name in failed or not self.attempt(
                    name, data, partial(add_surrogate, arena)
                )

    def for_each_model(self, step: Callable[[Subject, DatasetModels], object]) -> None:
        """Take a step with every model, and drop those that fail it."""
        for arena in self.arenas:
            for subject in arena.everyone:
                action = partial(step, subject, arena)
                if not self.attempt(subject.name, arena.data.info.name, action):
                    arena.subjects = [other for other in arena.subjects if other is not subject]
                    if arena.surrogate is subject:
                        arena.surrogate, arena.surrogate_failed = None, True

    def train_models(self) -> None:
        def train(subject: Subject, _: DatasetModels) -> None:
            subject.weights.train(self.messenger)
            for note in subject.weights.notes:
                self.note(note)

        self.for_each_model(train)

    def _subject(self, source: Source, arena: DatasetModels) -> Subject:
        built = build(source, arena.data, self.settings)
        built.adapter._logits_place = self._places.get(source.name)
        subject = Subject(built, arena.data, self.device, self.settings)
        for note in subject.notes:
            self.note(note)
        return subject

    def _find_attacks(self) -> dict[str, Attack]:
        texts = requested_attacks(self.settings)
        if NO_ATTACK in map(canonical_name, texts) and not ATTACKS.knows(NO_ATTACK):
            if len(texts) > 1:
                raise InputError(
                    "--attacks has 'none' beside other attacks. Give one or the other."
                )
            return {}
        try:
            return dict(map(make_attack, texts))
        except InputError as error:
            if self._plugin_problems:
                raise PluginError(str(error)) from error
            raise

    def _surrogate_for(self, arena: DatasetModels) -> Subject | None:
        source, settings = self._surrogate, self.settings
        for subject in arena.subjects:
            if subject.name == source.name:
                self.note(
                    f"{source.name} is the surrogate, so on itself a transfer attack is white-box."
                )
                return subject
        if arena.data.train is None and not (settings.surrogate or source.weights):
            advice = (
                f"{arena.data.info.name} has no training split to train a surrogate on. For "
                "transfer attacks, name a trained model with --surrogate NAME."
            )
            if settings.attacks:
                raise InputError(advice)
            self.note(f"No transfer attack was run: {advice}")
            return None
        return self._subject(source, arena)

    def _find_models(self) -> tuple[list[Source], Source]:
        settings = self.settings
        sources: dict[str, Source] = {}
        missing = []
        for text in settings.models or DEFAULT_MODELS:
            try:
                source = self._source(text)
            except (InputError, ModelError) as error:
                # A name that a broken plugin would have brought is that model's failure alone.
                if isinstance(error, InputError) and not self._plugin_problems:
                    raise
                missing.append((text, error))
                continue
            if sources.setdefault(source.name, source).file != source.file:
                raise InputError(f"Two models would be called '{source.name}'. Rename one file.")
        if not sources:
            raise PluginError(f"{missing[0][0]} cannot be used: {missing[0][1]}")
        for text, problem in missing:
            self.fail(text, "", problem)
        surrogate = self._source(settings.surrogate or DEFAULT_SURROGATE)
        known = {canonical_name(name): name for name in (surrogate.name, *sources)}
        files: dict[str, Path] = {}
        for name, file in map(split_assignment, settings.weights):
            if canonical_name(name) not in known:
                nearest = suggest(name, known.values())
                raise InputError(f"--weights names '{name}', which is not in this run. {nearest}")
            if files.setdefault(known[canonical_name(name)], file) != file:
                raise InputError(f"--weights gives '{name}' two files. Give it one.")
        keys = for_each_name("weights_key", settings.weights_key, files)
        self._places = for_each_name("logits", settings.logits, sources, others=[surrogate.name])
        *models, surrogate = (
            replace(s, weights=files.get(s.name), weights_key=keys.get(s.name))
            for s in (*sources.values(), surrogate)
        )
        return models, surrogate

    def _source(self, text: str) -> Source:
        if (module := self.objects.modules.get(text)) is not None:

            def given(_: DatasetInfo) -> nn.Module:
                return module

            return Source(text, given)
        try:
            return watched((text,), partial(named_source, text, self.settings.downloads_off))
        except (InputError, ModelError):
            raise
        except Exception as error:
            module_name = MODELS.choose(text).entry.module
            raise ModelError(f"{module_name} failed on import: {describe(error)}") from error

    def _load_data(self, loader: Loader) -> list[DatasetModels]:
        sources = [self.objects.data] if self.objects.data is not None else self.settings.dataset
        arenas: dict[str, DatasetModels] = {}
        for source in sources or [None]:
            data = loader.load(source)
            name, size = data.info.name, len(data.test)
            arena = arenas.setdefault(name, DatasetModels(data, protocol_for(self.settings, data)))
            if arena.data is not data and arena.data.test.fingerprint != data.test.fingerprint:
                raise InputError(f"Two data sets would be called '{name}'. Rename one.")
            for note in data.notes:
                self.note(note)
            if (self.settings.samples or 0) > size:
                self.note(
                    f"--samples is above the {size:,} test images of {name}, so all are used."
                )
        return list(arenas.values())


def make_attack(text: str) -> tuple[str, Attack]:
    choice = ATTACKS.choose(text)
    if choice.name in RESERVED_ATTACKS:
        raise InputError(f"The attack name '{choice.name}' is the harness's own. Rename it.")
    try:
        factory = watched((text,), choice.entry.load)
        require_options(choice, factory)
        attack = watched((text,), partial(factory, **choice.options))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot build the attack '{choice.name}': {describe(error)}.") from error
    if not isinstance(attack, Attack):
        raise InputError(f"The attack '{choice.name}' must be a subclass of harness.Attack.")
    return choice.name, attack
