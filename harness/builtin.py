"""The built-in models and attacks, registered as a plugin's are."""

from harness.core.registry import register_attack, register_model

for _name, _source, _summary in [
    ("kcn", "kcn:KCN", "Capsules into a Gaussian process, with a decoder. Signals: l2, entropy"),
    ("kcn-gp", "kcn:KCNGP", "KCN without the decoder. Signal: entropy"),
    ("capsnet", "capsnet:CapsNet", "The KCN paper's capsule network. Signal: l2"),
    ("capsnet-sabour", "capsnet:SabourCapsNet", "The full-size capsule network. Signal: l2"),
    ("cnn", "cnn:CNN", "Two convolutional layers; the default surrogate"),
    ("cnn-adv", "cnn:AdversarialCNN", "The CNN with PGD adversarial training; a robust control"),
]:
    register_model(_name, f"harness.models.{_source}", summary=_summary)

for _name, _source, _summary in [
    ("fgsm", "fgsm:FGSM", "One step along the model's gradient"),
    ("fgsm-transfer", "fgsm:TransferFGSM", "One step along a surrogate's gradient (black-box)"),
    ("noise", "noise:Noise", "Random noise of the same size, as a control"),
    ("pgd", "pgd:PGD", "Projected gradient descent with restarts"),
    ("apgd", "apgd:APGD", "Auto-PGD: cross-entropy, then targeted DLR"),
    ("fab", "fab:FAB", "Steps to the decision boundary, then back towards the image"),
    ("square", "square:Square", "Random search that needs no gradient"),
    ("finite-difference", "finite_difference:FiniteDifference", "Gradients estimated by queries"),
    ("min-norm", "min_norm:MinNorm", "The smallest perturbation for each image"),
    ("adaptive", "adaptive:Adaptive", "Misclassify and stay under the detector's threshold"),
]:
    register_attack(_name, f"harness.attacks.{_source}", summary=_summary)
