"""The same evaluation, run by the harness and by each peer as its documentation advises.

Each tool returns the robust accuracy on the images that all tools see, averaged over the budgets.
"""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import foolbox
import numpy as np
import torch
from pyautoattack import AutoAttack
from torch import Tensor, nn

from benchmarks.minimum_norm_peers import PEERS, robust_to
from harness.config.settings import Settings
from harness.core.extras import import_extra
from harness.data.loader import Loader
from harness.engine.manifest_entries import new_manifest
from harness.engine.resume.reuse import StoredWork
from harness.engine.run import run_plan
from harness.loading.models import build_models, probe_models, train_models
from harness.loading.run_inputs import RunInputs, UserObjects, read_inputs
from harness.planning.plan import Plan, make_plan
from harness.records.folder import RunFolder
from harness.records.opening import open_records
from harness.records.schema import Array
from harness.runtime.journal import Journal
from harness.runtime.progress import Messenger

PGD_STEPS = 40
ZOO_PLUGIN = "zoo.py"


@dataclass
class Comparison:
    """A comparison holds one model, its images and the budgets, which all tools share."""

    inputs: RunInputs
    journal: Journal
    peer_images: int | None = None
    """If given, the peers see only a random part of the images, of this size."""

    def __post_init__(self) -> None:
        inputs, journal = self.inputs, self.journal
        self.groups = groups = train_models(build_models(inputs, journal), journal)
        self.plan = self._probe_and_plan()
        protocol = groups[0].protocol
        self.loaded = groups[0].loaded_models[0]
        self.model = self.loaded.built.adapter
        self.batch_size = self.loaded.model.batch_size
        self.device = inputs.device
        self.norm = inputs.threats[0].threat.name
        self.budgets = list(protocol.sweeps[0].budgets)
        # The protocol lists its images in a random order, and the records are sorted.
        self.count = len(protocol.indices)
        shared = protocol.indices[: self.peer_images]
        self.is_shared = np.isin(np.sort(protocol.indices), shared)
        self.images = protocol.data.test.read(shared).to(self.device)
        self.labels = self.loaded.labels(protocol.data.test, shared).to(self.device)

    def _probe_and_plan(self) -> Plan:
        return make_plan(self.inputs, probe_models(self.groups, self.journal), self.journal)

    def ours(self) -> float:
        return float(self.robust_images()[:, self.is_shared].mean())

    def robust_images(self) -> Array:
        """Run all but the report, and return which images are robust at each budget.

        The time of the probe counts for `standard`, but not for a single attack.
        """
        plan = self.plan if self.inputs.settings.attacks else self._probe_and_plan()
        with tempfile.TemporaryDirectory() as path:
            folder, manifest = RunFolder(path), new_manifest(self.inputs, self.journal)
            run_plan(plan, StoredWork(folder, self.journal.messenger), manifest, self.journal)
            model = open_records(folder, manifest, manifest.entries[0])
            # The peers judge each budget alone, so nothing is carried up from a smaller one.
            return np.asarray(np.all([model.correct(a) for a in model.attacks], 0))

    def bare_fgsm(self) -> float:
        """Run the least work that FGSM needs: one gradient, and a forward pass for each budget."""
        correct = []
        for images, labels in self._batches():
            loss = nn.functional.cross_entropy(self.model(images.requires_grad_()), labels)
            step = torch.autograd.grad(loss, images)[0].sign()
            with torch.no_grad():
                attacked = (images.add(step, alpha=eps).clamp_(0, 1) for eps in self.budgets)
                correct += [self.model(batch).argmax(1) == labels for batch in attacked]
        return torch.cat(correct).float().mean().item()

    def foolbox(self, attack: Any) -> float:
        model = foolbox.PyTorchModel(self.model, (0, 1), device=self.device)
        broken = [attack(model, *batch, epsilons=self.budgets)[2] for batch in self._batches()]
        return 1 - torch.cat(broken, 1).float().mean().item()

    def art(self, make: Callable[[Any, float], Any]) -> float:
        classifier = import_extra("art.estimators.classification", "dev").PyTorchClassifier(
            self.model,
            nn.CrossEntropyLoss(),
            self.images.shape[1:],
            len(self.loaded.classes.names),
            clip_values=(0, 1),
            device_type="gpu" if self.device.type == "cuda" else "cpu",
        )
        images, labels = self.images.cpu().numpy(), self.labels.cpu().numpy()
        attacked = (make(classifier, eps).generate(images, labels) for eps in self.budgets)
        return float(
            np.mean([classifier.predict(x, self.batch_size).argmax(1) == labels for x in attacked])
        )

    def autoattack(self) -> float:
        norm = self.norm.capitalize()
        attack = AutoAttack(self.model, norm=norm, eps=self.budgets[0], seed=0, device=self.device)
        _, predictions = attack.run_standard_evaluation(
            self.images, self.labels, batch_size=self.batch_size
        )
        return float((predictions == self.labels).float().mean())

    def adv_lib(self, peer: str) -> float:
        eps = self.budgets[0]
        robust = [robust_to(peer, self.norm, self.model, *part, eps) for part in self._batches()]
        return torch.cat(robust).float().mean().item()

    def tools(self, attack_name: str) -> dict[str, Callable[[], float]]:
        art, size = import_extra("art.attacks.evasion", "dev"), self.batch_size

        def art_pgd(classifier: Any, eps: float) -> Any:
            steps = {"eps_step": 2.5 * eps / PGD_STEPS, "max_iter": PGD_STEPS, "num_random_init": 1}
            return art.ProjectedGradientDescent(
                classifier, eps=eps, batch_size=size, verbose=False, **steps
            )

        peers: dict[str, dict[str, Callable[[], float]]] = {
            "fgsm": {
                "bare floor": self.bare_fgsm,
                "foolbox": lambda: self.foolbox(foolbox.attacks.FGSM()),
                "ART": lambda: self.art(
                    lambda c, eps: art.FastGradientMethod(c, eps=eps, batch_size=size)
                ),
            },
            "pgd": {
                "foolbox": lambda: self.foolbox(foolbox.attacks.LinfPGD(steps=PGD_STEPS)),
                "ART": lambda: self.art(art_pgd),
            },
            "standard": {} if self.norm == "l0" else {"pyautoattack": self.autoattack},
        }
        for peer in PEERS.get(self.norm, ()):
            peers["standard"][f"adv-lib {peer}"] = partial(self.adv_lib, peer)
        return {"advharness": self.ours, **peers[attack_name]}

    def _batches(self) -> list[tuple[Tensor, Tensor]]:
        parts = (tensor.clone().split(self.batch_size) for tensor in (self.images, self.labels))
        return [(images.detach(), labels) for images, labels in zip(*parts, strict=True)]


def make_comparison(
    model: str,
    attack_name: str,
    budgets: Sequence[float],
    count: int,
    zoo: Path | None = None,
    threat: str = "linf",
    peer_images: int | None = None,
    **settings: Any,
) -> Comparison:
    """Prepare a comparison. `zoo` holds the model as a file, or a plugin that registers it."""
    options: dict[str, Any] = {
        "models": model,
        "threats": f"{threat}:{','.join(map(str, budgets))}",
        "samples": count,
        **settings,
    }
    options |= {"preset": "standard"} if attack_name == "standard" else {"attacks": attack_name}
    objects = None
    if zoo:
        is_file = model.endswith(".onnx")
        options |= {"models": str(zoo / model)} if is_file else {"plugin": [str(zoo / ZOO_PLUGIN)]}
        objects = _first_test_images("cifar10" if model.startswith("cifar") else "mnist", count)
    options.setdefault("dataset", None if objects else "mnist")
    journal = Journal(Messenger(quiet=True), debug=True)
    return Comparison(read_inputs(Settings.read(options), journal, objects), journal, peer_images)


def _first_test_images(dataset: str, count: int) -> UserObjects:
    """Return the first test images, which published figures use. `samples` draws a random set."""
    split = Loader().load(dataset).test
    indices = np.arange(min(count, len(split)))
    return UserObjects({}, (split.read(indices), split.labels[indices]))
