"""The figures that the papers report. They are printed beside ours, and affect no result."""

KCN_CITATION = "Killian, Goodwin, Brown and Son, Kernelized Capsule Networks (2019)"
KCN_DATASETS = ("mnist", "svhn", "cifar10")
KCN_MODELS = ("kcn", "capsnet", "kcn-gp")
KCN_THREAT = "linf"
KCN_SIDES = {"fgsm": "white-box", "fgsm-transfer": "black-box"}

# These are the KCN paper's Table 1, with each tuple in the order of KCN_DATASETS.
KCN_CLEAN = {
    ("capsnet", "accuracy"): (0.967, 0.850, 0.743),
    ("kcn-gp", "accuracy"): (0.993, 0.914, 0.777),
    ("kcn", "accuracy"): (0.994, 0.906, 0.776),
    ("kcn-gp", "entropy"): (0.0062, 0.059, 0.068),
    ("kcn", "entropy"): (0.0067, 0.033, 0.061),
    ("capsnet", "l2"): (0.349, 0.114, 0.455),
    ("kcn", "l2"): (0.339, 0.220, 0.977),
}

# These are the KCN paper's Table 2, in the same order.
KCN_AUC = {
    ("capsnet", "l2", "fgsm"): (0.8616, 0.8907, 0.8073),
    ("capsnet", "l2", "fgsm-transfer"): (0.8344, 0.8813, 0.7992),
    ("kcn", "l2", "fgsm"): (0.9072, 0.9266, 0.8915),
    ("kcn", "l2", "fgsm-transfer"): (0.9160, 0.9229, 0.9350),
    ("kcn", "entropy", "fgsm"): (0.7806, 0.7953, 0.7062),
    ("kcn", "entropy", "fgsm-transfer"): (0.7134, 0.8132, 0.7843),
    ("kcn-gp", "entropy", "fgsm"): (0.8860, 0.5688, 0.7580),
    ("kcn-gp", "entropy", "fgsm-transfer"): (0.8631, 0.6758, 0.6844),
}

# These white-box accuracies were read by eye from the curves on the KCN authors' poster.
KCN_UNDER_ATTACK = {
    ("mnist", 0.3, "kcn"): 0.80,
    ("mnist", 0.3, "kcn-gp"): 0.49,
    ("mnist", 0.3, "capsnet"): 0.22,
}

FASHION_CITATION = "Silva, A Quick Summary of Capsule Networks with an Application on FashionMNIST"
FASHION_ACCURACY = {"capsnet-sabour:routing=1": 0.897, "capsnet-sabour": 0.927, "cnn": 0.876}
