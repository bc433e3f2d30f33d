"""Models that are called or read in unusual ways, and faults that a small probe would miss."""

import random
from collections import namedtuple

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import harness
from harness.analysis.results import select
from harness.core.attack import Proposal
from harness.data.splits import shuffled
from tests.support import (
    KNOWN_COUNTS,
    KNOWN_DATA,
    KNOWN_EPS,
    Wrapped,
    codes,
    counts,
    digits,
    exactly_robust,
    first,
    known_model,
    linear_model,
    measure,
)

Heads = namedtuple("Heads", "aux main")
# A fault brings in query attacks, which spend all their queries at each budget that has survivors.
FEW_BUDGETS = "0 0.1"
FEW_COUNTS = [8, 4]


def on_known(call, **options):
    options = {"attacks": "pgd", "eps": KNOWN_EPS} | options
    return measure(Wrapped(known_model(), call), KNOWN_DATA, **options)


def notes(results):
    return " ".join(results.manifest.notes)


def messages(results, code):
    return " ".join(select(results.findings, code=code)["message"])


def marked_digits(count=200, marks=20):
    """Return digits of which a few have a white corner. The probe sees none of those few."""
    images, labels = first(digits()["test"], count)
    images = images.copy()
    images[:, 0, 0, 0] = 0
    images[shuffled(count, 0)[-marks:], 0, 0, 0] = 1
    return images, labels


def is_marked(images):
    # The probe's attack may whiten a corner too, but it leaves no image this dark.
    return (
        (images[:, 0, 0, 0] > 0.9)
        & (images[:, 0, :, -1].mean(1) < 0.25)
        & (images[:, 0, 1:, 0].amax(1) < 0.3)
    )


class TestInterfaceDiscovery:
    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("call", "options"),
        [
            (lambda net, x: net(x.view(8, 1, 2, 2)), {}),
            (lambda net, x: net(x.view(7, -1)), {"batch_size": 7}),
            (lambda net, x: net(x.view(10, -1)), {}),
            (lambda net, x: net(x.view(1, -1)), {}),
            (lambda net, x: net(x.flatten(1).squeeze()), {"batch_size": 3}),
            (lambda net, x: net(x).squeeze().flip(-1).flip(1), {"batch_size": 1}),
            (lambda net, x: net(x) * (1 if len(x) > 1 else -1), {"batch_size": 3}),
        ],
    )
    def test_a_model_that_takes_only_some_batch_sizes(self, call, options):
        results = on_known(call, **options)
        assert counts(results) == KNOWN_COUNTS
        assert "batch-dependent" not in codes(results)

    def test_grey_images_for_a_colour_model(self):
        colour = nn.Sequential(nn.Conv2d(3, 1, 1, bias=False), known_model())
        colour[0].weight.data.fill_(1 / 3)
        results = measure(colour, KNOWN_DATA, attacks="pgd", eps=KNOWN_EPS)
        assert counts(results) == KNOWN_COUNTS
        assert "--channels 3" in notes(results)

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("call", "position"),
        [
            (lambda net, x: [-net(x), net(x)], 1),
            (lambda net, x: Heads(-net(x), net(x)), "main"),
            (lambda net, x: {"out": -net(x), "heads": [x, net(x)]}, "m=heads.1"),
        ],
    )
    def test_a_choice_among_outputs_is_noted_and_can_be_overridden(self, call, position):
        usual, chosen = on_known(call), on_known(call, logits=position)
        assert usual.clean["correct"].item() == 2
        assert f"--logits m={str(position).removeprefix('m=')}" in notes(usual)
        assert counts(chosen) == KNOWN_COUNTS
        with pytest.raises(harness.InputError, match="--logits is '7'"):
            on_known(call, logits=7)

    def test_the_output_with_a_score_for_each_class_is_preferred(self):
        assert counts(on_known(lambda net, x: (x.flatten(1), net(x)))) == KNOWN_COUNTS

    @pytest.mark.slow
    @pytest.mark.parametrize(
        "text",
        [
            "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
            "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
            "GET was unable to find an engine to execute this computation",
            "input tensor must fit into 32-bit index math",
            "DefaultCPUAllocator: not enough memory: you tried to allocate 99 bytes.",
        ],
    )
    def test_the_batch_is_halved_however_a_lack_of_memory_is_worded(self, text):
        def call(net, images):
            if len(images) > 3:
                raise RuntimeError(text)
            return net(images)

        results = on_known(call)
        assert counts(results) == KNOWN_COUNTS
        assert "padded" not in notes(results)

    def test_a_single_logit_that_starts_at_zero_is_a_logit_once_trained(self):
        class Lone(harness.ModelAdapter):
            def __init__(self, dataset):
                super().__init__(dataset)
                self.weight = nn.Parameter(torch.zeros(()))

            def forward(self, images):
                return self.weight * (images.mean((1, 2, 3)) - 0.5)

            def recipe(self):
                return harness.Recipe(epochs=20, learning_rate=0.3, batch_size=50)

            def training_loss(self, images, labels):
                return nn.functional.binary_cross_entropy_with_logits(self(images), labels.float())

        harness.register_model("lone", Lone)
        levels = np.linspace(0, 1, 200, dtype=np.float32)
        train = np.tile(levels.reshape(-1, 1, 1, 1), (1, 1, 2, 2)), (levels > 0.5).astype(int)
        results = measure(
            "lone", {"train": train, "test": KNOWN_DATA}, attacks="pgd", eps=KNOWN_EPS
        )
        assert counts(results) == KNOWN_COUNTS


def raising_in_backward(error):
    class Raises(torch.autograd.Function):
        @staticmethod
        def forward(context, images):
            context.with_cudnn = torch.backends.cudnn.enabled
            return images.clone()

        @staticmethod
        def backward(context, gradient):
            if "cudnn RNN" in str(error) and not context.with_cudnn:
                return gradient
            raise error

    return lambda net, x: net(Raises.apply(x))


class TestBackwardPass:
    def test_a_recurrent_model_that_cudnn_refuses_is_attacked_without_it(self):
        error = RuntimeError("cudnn RNN backward can only be called in training mode")
        results = on_known(raising_in_backward(error))
        assert (counts(results, "pgd"), codes(results)) == (KNOWN_COUNTS, set())
        assert torch.backends.cudnn.enabled

    @pytest.mark.slow
    @pytest.mark.parametrize(
        "error", [RuntimeError("the kernel tripped"), torch.OutOfMemoryError("the kernel tripped")]
    )
    def test_any_other_error_is_reported_with_its_text(self, error):
        queries = ["square:queries=60", "finite-difference:steps=1"]
        results = on_known(raising_in_backward(error), attacks=["pgd", *queries], eps=FEW_BUDGETS)
        assert "the kernel tripped" in messages(results, "failed")
        assert "zero-gradient" not in codes(results)
        assert counts(results) == counts(results, "pgd") == []
        by_queries = on_known(raising_in_backward(error), attacks=queries, eps=FEW_BUDGETS)
        assert counts(by_queries) == FEW_COUNTS

    @pytest.mark.slow
    def test_a_step_with_no_derivative_is_named_and_queries_decide(self):
        results = on_known(lambda net, x: net(torch.from_numpy(x.numpy())), eps=FEW_BUDGETS)
        assert counts(results) == FEW_COUNTS
        assert "numpy" in messages(results, "zero-gradient")

    @pytest.mark.slow
    def test_a_signal_that_goes_through_numpy(self):
        class Guarded(harness.ModelAdapter):
            def forward(self, images):
                return known_model()(images)

            def predict(self, images):
                return harness.Prediction(self(images), {"s": images.numpy().std((1, 2, 3))})

        results = measure(Guarded(None), KNOWN_DATA, attacks=["pgd", "adaptive"], eps=KNOWN_EPS)
        assert counts(results, "pgd") == counts(results, "adaptive") == KNOWN_COUNTS
        assert "flat-signal" in codes(results)


class TestRandomness:
    @pytest.mark.slow
    @pytest.mark.parametrize("seed", range(3))
    @pytest.mark.parametrize("chance", [0.5, 0.05])
    @pytest.mark.parametrize("source", [lambda: torch.rand(()), np.random.rand, random.random])
    def test_one_coin_a_batch_is_found(self, source, chance, seed):
        def call(net, x):
            return net(x * (0.9 if source() < chance else 1))

        results = on_known(call, attacks="fgsm", eps=0.1, seed=seed)
        assert "random-output" in codes(results)

    @pytest.mark.slow
    @pytest.mark.parametrize("seed", range(5))
    def test_a_coin_from_a_generator_of_its_own_is_found(self, seed):
        coin = random.Random(seed)
        results = on_known(lambda net, x: net(x * coin.choice([0.9, 1])), attacks="fgsm", eps=0.1)
        assert "random-output" in codes(results)

    def test_a_draw_that_is_ignored_is_no_randomness(self):
        assert codes(on_known(lambda net, x: net(x + 0 * torch.rand(())))) == set()

    def test_noise_gives_no_false_sign_of_masking(self):
        model = Wrapped(linear_model(), lambda net, x: net(x + 0.25 * torch.randn_like(x)))
        results = measure(model, first(digits()["test"], 40), attacks="fgsm", eps=0.1)
        assert codes(results) == {"random-output", "upper-bound"}


class TestOutsideTheProbe:
    def measure(self, call, **options):
        options = {"attacks": "fgsm", "eps": 0.05} | options
        return measure(Wrapped(linear_model(), call), marked_digits(), **options)

    def test_randomness(self):
        results = self.measure(
            lambda net, x: net(x) + is_marked(x)[:, None] * torch.randn(len(x), 10)
        )
        assert "random-output" in codes(results)

    @pytest.mark.parametrize(
        ("cut", "code"),
        [(lambda x: x + (0 * x).sqrt(), "nan-gradient"), (torch.detach, "zero-gradient")],
    )
    def test_lost_gradients_are_found_and_queries_decide(self, cut, code):
        def call(net, x):
            return net(
                torch.stack([cut(i) if m else i for i, m in zip(x, is_marked(x), strict=True)])
            )

        results = self.measure(call, no_detection=True, eps=0.3)
        assert code in codes(results)
        assert counts(results, "fgsm")[0] >= 15
        assert counts(results) == [exactly_robust(linear_model(), *marked_digits(), 0.3).sum()]

    @pytest.mark.slow
    def test_a_gradient_that_vanishes_once_the_attack_has_begun(self):
        def call(net, x):
            is_attacked = ((x * 255).round() - x * 255).abs().amax((1, 2, 3), keepdim=True) > 0.01
            return net(torch.where(is_attacked, x.detach(), x))

        data = first(digits()["test"], 40)
        results = measure(Wrapped(linear_model(), call), data, attacks="pgd", eps=0.1)
        assert "stalled" in messages(results, "zero-gradient")
        assert counts(results) == [exactly_robust(linear_model(), *data, 0.1).sum()]

    def test_twice_the_columns(self):
        with pytest.raises(harness.ModelError, match="same number every time"):
            self.measure(lambda net, x: net(x).repeat(1, 2 if len(x) > 64 else 1))

    def test_dependence_on_the_batch(self):
        results = self.measure(lambda net, x: net(x) * (1 + is_marked(x).sum()))
        assert "batch-dependent" in codes(results)


class TestScores:
    @pytest.mark.slow
    @pytest.mark.parametrize(
        "squash", [lambda z: (8 * z).sigmoid(), lambda z: (8 * z).tanh(), lambda z: z.clamp(-1, 1)]
    )
    def test_saturated_scores_are_a_finding(self, squash):
        model = Wrapped(linear_model(), lambda net, x: squash(net(x)))
        attacks = ["fgsm", "square:queries=5", "finite-difference:steps=1"]
        results = measure(model, first(digits()["test"], 40), attacks=attacks, eps=0.5)
        assert "saturated-outputs" in codes(results)

    @pytest.mark.slow
    def test_infinity_for_every_class_is_no_answer(self):
        def call(net, x):
            return net(x) + torch.where(
                x[:, 0, 0, :1] == 0.2, torch.inf, 0
            )  # That image is of class 0.

        results = on_known(call, eps=FEW_BUDGETS)
        assert "nan-output" in codes(results)
        assert counts(results) == [7, 3]

    def test_one_hot_scores_are_never_a_figure_to_trust(self):
        model = Wrapped(linear_model(), lambda net, x: torch.eye(10)[net(x).argmax(1)])
        attacks = ["square:queries=5", "finite-difference:steps=1"]
        results = measure(model, first(digits()["test"], 40), attacks=attacks, eps=0.5)
        assert "far below the worst case" in messages(results, "coarse-outputs")
        assert "trust only" not in " ".join(results.findings["message"]).lower()

    def test_another_order_of_classes_is_pointed_out(self):
        swapped = Wrapped(linear_model(), lambda net, x: net(x)[:, [1, 0, *range(2, 10)]])
        results = measure(swapped, digits()["test"], attacks="none")
        assert "2 classes moved" in messages(results, "class-order")
        assert codes(measure(linear_model(), digits()["test"], attacks="none")) == set()

    def test_a_model_that_merges_classes_is_not_told_to_reorder_them(self):
        """Classes 0 and 2 are taken for 1 and 3, which are right, and no order can mend that."""
        labels = torch.arange(4).repeat_interleave(torch.tensor([30, 25, 30, 25]))
        images = torch.eye(4)[labels].view(-1, 1, 2, 2)
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 4, bias=False))
        model[1].weight.data = torch.eye(4)[[1, 1, 3, 3]].T
        assert "class-order" not in codes(measure(model, (images, labels), attacks="none"))

    def test_a_model_trained_on_the_text_order_of_numbers_is_told_so(self):
        order = torch.tensor([int(name) for name in sorted(map(str, range(12)))])
        model = Wrapped(nn.Flatten(), lambda net, x: net(x)[:, order])
        data = torch.eye(12).repeat(3, 1).view(36, 1, 2, 6), torch.arange(12).repeat(3)
        message = messages(measure(model, data, attacks="none"), "class-order")
        assert "100.0% with the classes in text order" in message


def test_queries_that_alone_break_three_percent_are_a_finding():
    def register(name, needs, breaks):
        class Scripted(harness.Attack):
            def sweep(self, task, budgets):
                wrong = torch.from_numpy(task.indices < breaks).view(-1, 1, 1, 1)
                yield Proposal(torch.where(wrong, 1 - task.images, task.images))

        Scripted.traits = harness.Traits({needs}, iterative=True)
        harness.register_attack(name, Scripted)

    register("gradients", "gradients", 20)
    register("equal", "scores", 20)
    register("better", "scores", 26)
    data = np.full((200, 1, 2, 2), 0.6, np.float32), np.ones(200, int)
    equal, better = (
        measure(known_model(), data, attacks=["gradients", name], eps=0.2)
        for name in ("equal", "better")
    )
    assert codes(better) - codes(equal) == {"queries-break-more"}


def test_a_baseline_signal_has_no_worst_case_where_attacks_stop_at_the_boundary():
    def rows(*attacks):
        results = measure(linear_model(), first(digits()["test"], 60), attacks=attacks, eps=0.3)
        return select(results.detection, attack="worst-case", signal="max-softmax")

    assert len(rows("fgsm")) == 1
    assert rows("fgsm", "pgd").empty


@pytest.mark.slow
def test_an_infinite_median_radius_gives_a_report():
    model = Wrapped(known_model(), lambda net, x: net(x) * 0.01 + torch.tensor([9.0, 0]))
    results = harness.evaluate(
        {"m": model}, (KNOWN_DATA[0], [0] * 10), attacks="min-norm:steps=2", eps=0.1
    )
    assert "none found for most images" in results.report.read_text()


def test_l2_does_not_rank_models_that_see_different_sizes(cli, tmp_path, without_figures):
    class Framed(harness.ModelAdapter):
        def __init__(self, dataset, side=2):
            super().__init__(dataset)
            self.framing = harness.Framing((side, side), side)

        def forward(self, images):
            return 10 * (images.mean((1, 2, 3)) - 0.5)

    harness.register_model("framed", Framed)
    for index, level in enumerate(range(60, 200, 7)):
        (folder := tmp_path / "images" / str(int(level > 127))).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), level).save(folder / f"{index}.png")
    run = "evaluate --dataset images --norm l2 --eps 0.4 --attacks pgd:steps=5"
    outcome = cli(f"{run} --models framed framed:side=8 --out run")
    assert "different sizes" in outcome.out
    assert "best" not in outcome.out
    compared = cli("compare run").out
    assert "different sizes" in compared
    assert "worst-case" not in compared


def test_the_probe_uses_the_built_in_pgd_even_if_a_plugin_shadows_it():
    class Idle(harness.Attack):
        def perturb(self, task, eps):
            return task.images

    harness.register_attack("pgd", Idle)
    assert counts(on_known(lambda net, x: net(x), attacks="fgsm")) == KNOWN_COUNTS
