"""The built-in names, each with its code and the summary that `list` prints.

The report also quotes an attack's summary, without any part in brackets.
"""

from harness.core.registry import ATTACKS, CERTIFIERS, MODELS, THREATS

MODELS.add_built_ins(
    "harness.models",
    {
        "kcn": (
            "capsules.kcn:KCN",
            "Kernelized Capsule Network (KCN). Detection signals: l2, entropy",
        ),
        "kcn-gp": ("capsules.kcn:KCNGP", "KCN without the decoder. Detection signal: entropy"),
        "capsnet": (
            "capsules.capsnet:CapsNet",
            "The KCN paper's baseline capsule network. Detection signal: l2",
        ),
        "capsnet-sabour": (
            "capsules.capsnet:SabourCapsNet",
            "The full-size capsule network of Sabour et al. Detection signal: l2",
        ),
        "cnn": ("cnn:CNN", "A small convolutional network, which is also the default surrogate"),
        "cnn-adv": ("cnn:AdversarialCNN", "The same network with PGD adversarial training"),
        "timm:*": ("hubs.timm:load", "A timm model, such as timm:resnet18.a1_in1k"),
        "hf:*": ("hubs.hugging_face:load", "A Hugging Face transformers model"),
        "torchvision:*": ("hubs.torchvision:load", "A torchvision model"),
        "*.pt2": ("exported:load_exported", "A file saved by torch.export"),
        "*.onnx": ("onnx.factory:load", "An ONNX file, float or quantised"),
    },
)

ATTACKS.add_built_ins(
    "harness.attacks",
    {
        "fgsm": ("gradient.fgsm:FGSM", "One step along the model's gradient"),
        "fgsm-transfer": (
            "gradient.fgsm:TransferFGSM",
            "One step along a surrogate's gradient (black-box)",
        ),
        "pgd-transfer": (
            "gradient.transfer:TransferPGD",
            "Many steps along a surrogate's gradient (black-box)",
        ),
        "noise": ("noise:Noise", "Random noise of the same size, as a control"),
        "pgd": ("gradient.pgd:PGD", "Projected gradient descent with restarts"),
        "apgd": ("gradient.apgd:APGD", "Auto-PGD on cross-entropy, then on targeted DLR"),
        "multi-target": (
            "gradient.multi_target:MultiTarget",
            "PGD towards each wrong class, keeping the most promising ones",
        ),
        "shrinking-pgd": (
            "gradient.shrinking_pgd:ShrinkingPGD",
            "Sparse PGD in an ℓ1 ball that shrinks to ε",
        ),
        "auto-bpda": ("adaptive.auto_bpda:AutoBPDA", "BPDA on the class scores inside the model"),
        "short-search": (
            "gradient.short_search:ShortSearch",
            "A short gradient attack (`standard` runs it first)",
        ),
        "multi-loss": (
            "gradient.multi_loss:MultiLoss",
            "PGD on each loss that suits the task (for labels, pixels and objects)",
        ),
        "short-multi-loss": (
            "gradient.multi_loss:ShortMultiLoss",
            "Ten steps of PGD on a loss that suits the task",
        ),
        "short-bpda": ("adaptive.auto_bpda:ShortBPDA", "A short run of auto-bpda"),
        "fab-fmn": ("gradient.fab_fmn:FABThenFMN", "A short run of FAB, continued by FMN"),
        "fab": (
            "gradient.fab:FAB",
            "A minimum-norm search along the decision boundary (Fast Adaptive Boundary)",
        ),
        "square": (
            "score_based.square:Square",
            "Random search with square patterns, on scores alone (Square Attack)",
        ),
        "finite-difference": (
            "score_based.finite_difference:FiniteDifference",
            "Gradients estimated from the scores",
        ),
        "rays": (
            "decision_based.rays:RayS",
            "A search of the ℓ∞ ball's corners, on labels alone (RayS)",
        ),
        "hop-skip-jump": (
            "decision_based.hop_skip_jump:HopSkipJump",
            "A walk along the decision boundary, on labels alone (HopSkipJump)",
        ),
        "min-norm": (
            "gradient.min_norm:MinNorm",
            "A search for each image's smallest perturbation (FMN)",
        ),
        "sigma-zero": (
            "gradient.sigma_zero:SigmaZero",
            "A gradient search for the fewest pixels to change (σ-zero)",
        ),
        "sparse-rs": (
            "score_based.sparse_rs:SparseRS",
            "Random search for a few pixels to change (Sparse-RS)",
        ),
        "adaptive": (
            "adaptive.orthogonal_pgd:Adaptive",
            "Fools the classifier and its detector together",
        ),
        "grid": ("grid:Grid", "Every rotation or translation on a fine grid"),
        "corrupt": ("corrupt:Corrupt", "One seeded corruption of each image, with no search"),
        "patch-pgd": (
            "gradient.patch_pgd:PatchPGD",
            "PGD on a patch, with a search for its position",
        ),
        "patch-rs": (
            "score_based.patch_rs:PatchRS",
            "Random search for a patch and its position (Patch-RS)",
        ),
        "art:*": ("external.art:load", "An attack from ART, such as art:DeepFool. See `list art`"),
        "foolbox:*": (
            "external.foolbox:load",
            "An attack such as foolbox:LinfPGD. See `list foolbox`",
        ),
        "autoattack": (
            "external.autoattack:AutoAttack",
            "The reference AutoAttack, from pyautoattack",
        ),
    },
)

ATTACKS.add_built_ins(
    "harness.training",
    {"universal": ("universal:Universal", "One perturbation for all images (see --universal)")},
)

THREATS.add_built_ins(
    "harness.threats",
    {
        "linf": ("linf:Linf", "Every pixel may change by up to ε"),
        "l2": ("l2:L2", "The change may have a Euclidean norm of up to ε"),
        "l1": ("l1:L1", "The absolute changes may add up to ε"),
        "l0": ("l0:L0", "Up to ε pixels may take any value"),
        "patch": ("patch:Patch", "One square of side ε pixels, anywhere, may take any values"),
        "rotation": ("rotation:Rotation", "The image may rotate by up to ε degrees"),
        "translation": (
            "translation:Translation",
            "The image may shift by up to ε pixels along each axis",
        ),
        "corruptions": (
            "corruptions:Corruptions",
            "All 15 common corruptions, at severities ε from 1 to 5",
        ),
    },
)

_CORRUPTIONS = {
    "noise": ["gaussian_noise", "shot_noise", "impulse_noise"],
    "blur": ["defocus_blur", "glass_blur", "motion_blur", "zoom_blur"],
    "weather": ["snow", "frost", "fog", "brightness"],
    "digital": ["contrast", "elastic_transform", "pixelate", "jpeg_compression"],
}
"""These are the corruptions of Hendrycks and Dietterich (2019), in that paper's four groups."""
THREATS.add_built_ins(
    "harness.threats",
    {
        name: ("corruptions:Corruption", f"A common corruption ({group})")
        for group, names in _CORRUPTIONS.items()
        for name in names
    },
)

# The certifiers run in this order.
CERTIFIERS.add_built_ins(
    "harness.verification",
    {
        "linear": ("linear:LinearBounds", "Linear bound propagation (CROWN), under linf and l2"),
        "solver": (
            "solver:Solver",
            "Complete verification of ReLU networks by branch and bound, under linf",
        ),
        "smoothing": ("smoothing:Smoothing", "Randomised smoothing of any model, under l2"),
    },
)
