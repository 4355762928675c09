"""The whole scoring as one differentiable module, which fitting, attacks and both exports share."""

from torch import Tensor, nn


class Detector(nn.Module):
    def __init__(self, twin: nn.Module, fusion: nn.Module) -> None:
        super().__init__()
        self.twin, self.fusion, self.training = twin, fusion, False

    def forward(self, images: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        twin_logits = self.twin(images)
        return twin_logits, self.fusion(logits, twin_logits)


class Guarded(Detector):
    def __init__(self, classifier: nn.Module, twin: nn.Module, fusion: nn.Module) -> None:
        super().__init__(twin, fusion)
        self.classifier = classifier

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        logits = self.classifier(images)
        return logits, *super().forward(images, logits)
