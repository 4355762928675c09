"""Figures from the two papers, for the columns beside ours."""

# The SAR paper's table 2, in the order FGSM, BIM, CW, DeepFool by global, R1, R2, R3.
_CELLS = [f"{a} {r}" for a in ("FGSM", "BIM", "CW", "DeepFool") for r in ("global", "R1", "R2", "R3")]


def _by_cell(percentages: str) -> dict[str, float]:
    return {cell: float(text) / 100 for cell, text in zip(_CELLS, percentages.split(), strict=True)}


SUCCESS = {
    "mstar-resnet34": _by_cell("96.0 65.9 28.2 3.0 97.3 83.6 39.1 3.4 100 100 97.0 51.9 98.9 73.1 56.3 9.6"),
    "mstar-densenet121": _by_cell("93.1 97.2 70.0 20.6 100 100 95.3 30.8 99.9 99.9 99.8 87.7 99.9 95.9 55.4 4.4"),
    "mstar-vgg16": _by_cell("97.8 71.4 35.2 4.8 99.1 84.0 46.6 5.9 100 100 96.6 31.6 96.3 64.7 33.1 0.7"),
}

# Means over the cells of tables 3 and 4: (AUROC, caught at 5% false alarms).
SAR_MEANS = {
    "mstar-densenet121": {
        "STD": (0.77, 0.43),
        "ED": (0.796, 0.49),
        "LID": (0.875, 0.598),
        "Mahalanobis": (0.895, 0.612),
        "FED, stale attacks": (0.979, 0.911),
    },
    "mstar-resnet34": {
        "STD": (0.654, 0.361),
        "ED": (0.829, 0.507),
        "LID": (0.888, 0.691),
        "Mahalanobis": (0.922, 0.701),
        "FED, stale attacks": (0.972, 0.877),
    },
    "mstar-vgg16": {
        "STD": (0.667, 0.161),
        "ED": (0.696, 0.226),
        "LID": (0.834, 0.551),
        "Mahalanobis": (0.79, 0.4),
        "FED, stale attacks": (0.952, 0.766),
    },
}

# The twin paper's tables III to V, for ResNet-18, in the order FGSM, PGD, CW, JSMA.
TWIN_PAPER = {
    "Lee's Mahalanobis, AUROC": (0.994, 0.983, 0.727, 0.921),
    "Keyed twin, AUROC": (0.805, 1.000, 0.952, 0.952),
    "Lee's Mahalanobis, accuracy": (0.990, 0.974, 0.598, 0.865),
    "Keyed twin, accuracy": (0.740, 0.999, 0.939, 0.942),
    "Lee's Mahalanobis fitted on CW, accuracy": (0.971, 0.960, None, 0.695),
    "Keyed twin fitted on CW, accuracy": (0.553, 0.961, None, 0.940),
}
