from pathlib import Path

import numpy as np
import pytest
import torch

import harness
from harness.data.loading import Loader
from harness.data.splits import hold_out
from harness.training import loop
from harness.training.augment import augment
from tests.support import counts, digits, measure

TRAIN = "train --models cnn --dataset digits --epochs 3"


@pytest.fixture
def epochs(monkeypatch):
    """Counts the epochs that are trained, with an empty cache."""
    monkeypatch.setenv("HARNESS_CACHE", "cache")
    done, save = [], loop.save_checkpoint
    monkeypatch.setattr(loop, "save_checkpoint", lambda *a: (save(*a), done.append(len(a[3]))))
    return done


def weights():
    from safetensors.torch import load

    (file,) = Path("cache").glob("*.safetensors")
    return file, load(file.read_bytes())


def test_the_second_run_trains_nothing_but_another_seed_or_recipe_does(cli, epochs):
    for more, expected in (("", 3), ("--batch-size 7", 3), ("--seed 1", 6), ("--epochs 4", 10)):
        assert cli(f"{TRAIN} {more}").status == 0
        assert len(epochs) == expected


def test_interrupted_training_resumes_to_the_same_weights(cli, epochs, monkeypatch):
    cli(TRAIN)
    file, undisturbed = weights()
    file.unlink()
    epochs.clear()
    with monkeypatch.context() as patch:
        patch.setattr(
            loop, "augment", lambda *a: augment(*a) if len(epochs) < 2 else signal_interrupt()
        )
        assert cli(TRAIN).status == 130
    cli(TRAIN)
    assert epochs == [1, 2, 3]
    torch.testing.assert_close(weights()[1], undisturbed, rtol=0, atol=0)


def signal_interrupt():
    raise KeyboardInterrupt


def test_damaged_weights_are_made_again(cli, epochs):
    cli(TRAIN)
    file, sound = weights()
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    assert "damaged" in cli(TRAIN).err
    torch.testing.assert_close(weights()[1], sound, rtol=0, atol=0)


def test_a_model_that_failed_to_learn_is_reported_and_not_cached(cli, epochs):
    images, labels = digits()["train"]
    np.savez("noise.npz", x_train=images * 0, y_train=labels, x_test=images, y_test=labels)
    outcome = cli("train --models cnn --dataset noise.npz --epochs 1")
    assert (outcome.status, epochs) == (1, [1])
    assert "failed to learn" in outcome.err
    assert not [file for file in Path("cache").iterdir() if file.suffix != ".lock"]


def test_training_in_pieces_when_memory_runs_out_gives_the_same_losses():
    class Tight(harness.ModelAdapter):
        def __init__(self, dataset, room):
            super().__init__(dataset)
            self.room, self.layer = room, torch.nn.Linear(144, 10)

        def forward(self, images):
            if len(images) > self.room:
                raise torch.OutOfMemoryError
            return self.layer(images.flatten(1))

        def recipe(self):
            return harness.Recipe(epochs=2, learning_rate=0.05)

    harness.register_model("net", Tight)
    results = measure(["net:room=999", "net:room=40"], digits(), attacks="noise", eps=0)
    roomy, tight = ([epoch["loss"] for epoch in e.history] for e in results.manifest.entries)
    assert tight == pytest.approx(roomy, rel=1e-4)


def test_validation_images_are_never_trained_on():
    fit, held = hold_out(Loader().load("digits").train)
    assert sorted([*fit, *held]) == list(range(1297))


def test_a_shift_moves_whole_images_by_at_most_its_size():
    images = torch.zeros(400, 2, 7, 7)
    images[:, :, 3, 3] = 1
    moved = augment(images, harness.Recipe(shift=1))
    assert torch.equal(moved[:, 0], moved[:, 1])
    assert {tuple(at) for at in moved[:, 0].nonzero()[:, 1:].tolist()} == {
        (r, c) for r in (2, 3, 4) for c in (2, 3, 4)
    }


def test_built_in_models_learn_any_size_and_number_of_classes():
    def colour(split):
        images, labels = digits(20)[split]
        return np.repeat(images[labels < 3][..., :17], 3, axis=1), labels[labels < 3]

    data = {split: colour(split) for split in ("train", "test")}
    results = measure(["kcn", "capsnet", "cnn"], data, epochs=10, attacks="fgsm", eps=0.1)
    assert (results.clean["accuracy"] > 0.9).all()


def test_adversarial_training_buys_robustness():
    class Hardened(harness.ModelAdapter):
        def __init__(self, dataset, eps=0.0):
            super().__init__(dataset)
            self.eps, self.layer = eps, torch.nn.Linear(144, 10)

        def forward(self, images):
            return self.layer(images.flatten(1))

        def recipe(self):
            return harness.Recipe(epochs=40, learning_rate=0.05, adversarial_eps=self.eps)

    harness.register_model("net", Hardened)
    plain, hardened = counts(measure(["net", "net:eps=0.1"], digits(), attacks="pgd", eps=0.1))
    assert hardened > plain + 25


def test_bfloat16_training_sees_its_own_updates(monkeypatch):
    monkeypatch.setattr(loop, "_has_bfloat16", lambda device: True)

    class Linear(harness.ModelAdapter):
        def __init__(self, dataset):
            super().__init__(dataset)
            self.layer = torch.nn.Linear(144, 10)

        def forward(self, images):
            return self.layer(images.flatten(1))

        def recipe(self):
            return harness.Recipe(learning_rate=0.05, bfloat16=True)

    harness.register_model("net", Linear)
    history = measure("net", digits(), attacks="noise", eps=0).manifest.entries[0].history
    assert history[-1]["loss"] < history[0]["loss"] / 4
