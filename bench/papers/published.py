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

# Tables 3, 4 and 7 for ResNet-34, in percent, in the order of SAR_METHODS.
SAR_METHODS = ("STD", "ED", "LID", "MD", "FED")
SAR_CAUGHT = {
    "FGSM global": (30.0, 50.3, 89.1, 85.5, 89.3),
    "FGSM R1": (24.1, 48.0, 80.6, 80.7, 88.4),
    "FGSM R2": (19.6, 44.6, 61.8, 51.9, 78.5),
    "BIM global": (44.8, 22.3, 83.8, 63.0, 76.5),
    "BIM R1": (65.8, 25.0, 93.0, 44.6, 73.4),
    "BIM R2": (11.9, 35.2, 42.5, 39.0, 79.4),
    "CW global": (40.7, 18.9, 90.2, 72.7, 85.9),
    "CW R1": (14.0, 32.5, 80.4, 64.6, 90.9),
    "CW R2": (11.5, 51.6, 69.8, 72.4, 92.8),
    "CW R3": (16.3, 43.6, 51.8, 51.2, 90.5),
    "DeepFool global": (62.5, 96.3, 59.8, 94.7, 98.9),
    "DeepFool R1": (65.4, 95.4, 49.7, 94.9, 98.6),
    "DeepFool R2": (62.2, 95.0, 46.3, 96.3, 97.3),
}
SAR_AUROC = {
    "FGSM global": (60.5, 82.7, 94.5, 95.5, 97.5),
    "FGSM R1": (65.5, 86.8, 91.5, 89.7, 97.5),
    "FGSM R2": (67.3, 87.2, 81.3, 87.8, 95.8),
    "BIM global": (60.2, 60.8, 96.2, 93.8, 95.3),
    "BIM R1": (82.2, 62.9, 98.3, 81.7, 93.8),
    "BIM R2": (66.0, 87.5, 84.1, 87.3, 96.6),
    "CW global": (66.3, 62.1, 98.0, 95.9, 96.8),
    "CW R1": (60.5, 78.4, 96.3, 88.7, 97.8),
    "CW R2": (65.5, 87.1, 93.4, 91.8, 98.3),
    "CW R3": (68.4, 87.8, 86.6, 90.6, 98.1),
    "DeepFool global": (60.0, 97.6, 81.8, 98.2, 98.8),
    "DeepFool R1": (65.4, 98.3, 78.1, 98.5, 98.8),
    "DeepFool R2": (62.2, 98.2, 74.2, 98.5, 98.7),
    "FGSM 2/255 global": (53.6, 74.2, 74.3, 79.5, 88.4),
    "FGSM 4/255 global": (68.4, 84.7, 87.8, 92.1, 96.4),
    "FGSM 16/255 R3": (73.7, 87.1, 80.7, 87.9, 93.8),
    "FGSM 32/255 R3": (76.2, 88.4, 87.3, 89.6, 97.5),
}
# Tables 6 and 8 for ResNet-34.
OTHER_SUCCESS = {
    "FGSM 2/255 global": 0.126,
    "FGSM 4/255 global": 0.436,
    "FGSM 16/255 R3": 0.281,
    "FGSM 32/255 R3": 0.609,
    "energy-aware FGSM global": 0.024,
    "energy-aware BIM global": 0.0244,
}

# The twin paper's table II: clean, FGSM, PGD, CW, JSMA.
TWIN_ACCURACY = {"plain": (0.952, 0.557, 0.100, 0.100, 0.104), "keyed": (0.916, 0.812, 0.882, 0.911, 0.743)}

# The twin paper's tables III to V, for ResNet-18, in the order FGSM, PGD, CW, JSMA.
TWIN_PAPER = {
    "Lee's Mahalanobis, AUROC": (0.994, 0.983, 0.727, 0.921),
    "Keyed twin, AUROC": (0.805, 1.000, 0.952, 0.952),
    "Lee's Mahalanobis, accuracy": (0.990, 0.974, 0.598, 0.865),
    "Keyed twin, accuracy": (0.740, 0.999, 0.939, 0.942),
    "Lee's Mahalanobis fitted on CW, accuracy": (0.971, 0.960, None, 0.695),
    "Keyed twin fitted on CW, accuracy": (0.553, 0.961, None, 0.940),
}
