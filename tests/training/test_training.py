from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import harness
from harness.data.loader import Loader
from harness.training import loop
from harness.training.augment import augment
from tests.support import counts, digits, measure

TRAIN = "train --models cnn --dataset digits --epochs 3"


def weights():
    from safetensors.torch import load

    (file,) = Path("cache").glob("*.safetensors")
    return file, load(file.read_bytes())


@pytest.mark.slow
def test_the_second_run_trains_nothing_but_another_seed_or_recipe_does(cli, epochs):
    for more, expected in (("", 3), ("--batch-size 7", 3), ("--seed 1", 6), ("--epochs 4", 10)):
        assert cli(f"{TRAIN} {more}").status == 0
        assert len(epochs) == expected


@pytest.mark.slow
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


@pytest.mark.slow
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


def test_training_in_micro_batches_when_memory_runs_out_gives_the_same_losses():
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


def test_validation_images_are_never_trained_on(cli, epochs):
    """Each image carries its number, so the model itself tells which ones it was shown."""
    trained_on, shown = set(), set()

    def numbers(images):
        return (images[:, 0, 0, 0] * 255).round().int().tolist()

    class Witness(harness.ModelAdapter):
        def __init__(self, dataset):
            super().__init__(dataset)
            self.layer = torch.nn.Linear(144, 10)

        def forward(self, images):
            shown.update(numbers(images))
            return self.layer(images.flatten(1))

        def training_loss(self, images, labels):
            trained_on.update(numbers(images))
            return super().training_loss(images, labels)

        def recipe(self):
            return harness.Recipe(epochs=3, batch_size=20, learning_rate=0.1)

    images, labels = (part[:220].copy() for part in digits()["train"])
    images[:, 0, 0, 0] = np.arange(220) / 255
    np.savez(
        "numbered.npz",
        x_train=images[:200],
        y_train=labels[:200],
        x_test=images[200:],
        y_test=labels[200:],
    )
    harness.register_model("witness", Witness)
    assert cli("train --models witness --dataset numbered.npz").status == 0
    assert len(trained_on) == 180
    assert trained_on < set(range(200)) <= shown


def test_a_shift_moves_whole_images_by_at_most_its_size():
    images = torch.zeros(400, 2, 7, 7)
    images[:, :, 3, 3] = 1
    moved = augment(images, harness.Recipe(shift=1))
    assert torch.equal(moved[:, 0], moved[:, 1])
    assert {tuple(position) for position in moved[:, 0].nonzero()[:, 1:].tolist()} == {
        (r, c) for r in (2, 3, 4) for c in (2, 3, 4)
    }


@pytest.mark.parametrize(("fill", "darkest"), [("edge", 1), ("black", 0)])
def test_a_shift_fills_its_gap_as_told(fill, darkest):
    assert (
        augment(torch.ones(50, 1, 7, 7), harness.Recipe(shift=2, shift_fill=fill)).min() == darkest
    )


@pytest.mark.parametrize(
    ("field", "value", "advice"),
    [
        ("schedule", "cosine", "constant"),
        ("shift_fill", 0, "black, edge"),
        ("betas", 0.9, "two numbers"),
        ("betas", (0.9,), "two numbers"),
        ("betas", (0.9, 1), "two numbers"),
    ],
)
def test_a_recipe_refuses_a_bad_value_by_name(field, value, advice):
    with pytest.raises(harness.InputError, match=f"{field}.*{advice}"):
        harness.Recipe(**{field: value})


def test_a_whole_number_among_the_betas_suits_torch():
    betas = harness.Recipe(betas=[0, 0.99]).betas
    assert torch.optim.AdamW([torch.zeros(1)], betas=betas).defaults["betas"] == (0, 0.99)


def test_a_constant_schedule_with_default_betas_is_torchs_adam():
    class Line(harness.ModelAdapter):
        def __init__(self, dataset=None):
            super().__init__(dataset)
            torch.manual_seed(0)
            self.layer = torch.nn.Linear(144, 10)

        def forward(self, images):
            return self.layer(images.flatten(1))

    recipe = harness.Recipe(
        epochs=30, batch_size=9999, learning_rate=0.01, schedule="constant", betas=(0.9, 0.999)
    )
    job, cpu = loop.TrainingJob(recipe, Loader().load(digits()).train, seed=0), torch.device("cpu")
    ours, theirs = Line(), Line()
    loop.train(ours, job, cpu, Path("checkpoint"), lambda *_: None, lambda _: None)
    adam = torch.optim.Adam(theirs.parameters(), lr=0.01)
    for _ in range(30):
        adam.zero_grad()
        theirs.training_loss(*job.batch(job.train_indices, cpu)).backward()
        adam.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_built_in_models_learn_any_size_and_number_of_classes():
    def colour(split):
        images, labels = digits(20)[split]
        return np.repeat(images[labels < 3][..., :17], 3, axis=1), labels[labels < 3]

    data = {split: colour(split) for split in ("train", "test")}
    results = measure(["kcn", "capsnet", "cnn"], data, epochs=10, attacks="fgsm", eps=0.1)
    assert (results.clean["accuracy"] > 0.9).all()


@pytest.mark.slow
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
    monkeypatch.setattr(loop, "has_bfloat16", lambda device: True)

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


OUTPUTS = {
    "tuple": lambda logits: (logits, logits.sum(1)),
    "dict": lambda logits: {"features": logits.exp(), "logits": logits},
    "object": lambda logits: SimpleNamespace(logits=logits),
    "one logit": lambda logits: logits[:, 1],
}


class ZeroOrOne(harness.ModelAdapter):
    def __init__(self, dataset, form=None):
        super().__init__(dataset)
        self.form, self.layer = form, torch.nn.Linear(144, 1)

    def forward(self, images):
        logits = torch.nn.functional.pad(self.layer(images.flatten(1)), (1, 0))
        return OUTPUTS[self.form](logits) if self.form else logits

    def recipe(self):
        return harness.Recipe(epochs=3, batch_size=32, learning_rate=0.05, adversarial_eps=0.1)


@pytest.fixture
def zeros_and_ones():
    (x, y), (x_test, y_test) = ((x[y < 2], y[y < 2]) for x, y in digits().values())
    np.savez("two.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)


@pytest.mark.slow
@pytest.mark.parametrize("form", OUTPUTS)
def test_any_form_of_output_trains_as_plain_logits_do(cli, epochs, zeros_and_ones, form):
    harness.register_model("plain", ZeroOrOne)
    harness.register_model("other", lambda dataset: ZeroOrOne(dataset, form))
    assert cli("train --models plain --dataset two.npz").status == 0
    file, plain = weights()
    file.unlink()
    assert cli("train --models other --dataset two.npz").status == 0
    torch.testing.assert_close(weights()[1], plain)


def test_a_lone_probability_is_validated_at_one_half(cli, epochs, zeros_and_ones):
    class Sigmoid(ZeroOrOne):
        def forward(self, images):
            return self.layer(images.flatten(1)).sigmoid()

        def training_loss(self, images, labels):
            return torch.nn.functional.binary_cross_entropy(self(images)[:, 0], labels.float())

    harness.register_model("sigmoid", Sigmoid)
    assert "100.00%" in cli("train --models sigmoid --dataset two.npz").out


def test_a_recipe_that_weights_replace_is_not_skipped_in_silence(cli, epochs, zeros_and_ones):
    harness.register_model("net", ZeroOrOne)
    torch.save(torch.nn.Linear(144, 1).state_dict(), "best.pt")
    printed = cli("train --models net --weights best.pt --dataset two.npz")
    assert "its recipe is not run. harden trains it further" in printed.err
    assert not epochs


def test_only_subnormal_momentum_is_flushed():
    weight = torch.nn.Parameter(torch.zeros(3))
    optimizer = torch.optim.AdamW([weight], betas=(0.5, 0.5))
    weight.grad = torch.tensor([-(2.0**-130), -(2.0**-120), 1])
    optimizer.step()
    loop.flush_subnormal_momentum(optimizer)
    assert optimizer.state[weight]["exp_avg"].tolist() == [0, -(2.0**-121), 0.5]
