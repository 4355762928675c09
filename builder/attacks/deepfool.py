"""DeepFool: repeated steps to the nearest linearised decision boundary, in L2."""

import torch
from torch import Tensor

from builder.attacks.goal import Goal, gradient, per_image
from builder.compute import Model

RECONSIDER_EVERY = 5  # comparing all rival classes costs one backward pass each, and the nearest seldom changes


def deepfool(
    model: Model, images: Tensor, goal: Goal, *, steps: int = 30, overshoot: float = 0.01, rivals: int = 9
) -> Tensor:
    """The model sees each iterate as it would be saved, so an image stops only when it survives rounding."""
    current, nearest = images.clone(), goal.labels.clone()
    active = torch.arange(len(images), device=images.device)
    for step in range(steps):
        part = goal[active]
        saved = part.render(images[active], current[active]).requires_grad_()
        logits = model(saved)
        unfinished = part.lead(logits) <= 0
        if not unfinished.any():
            break
        own = part.labels[:, None]
        others = logits.detach().scatter(1, own, -torch.inf)
        if goal.targeted:
            source, candidates = others.argmax(1, keepdim=True), own
        elif step % RECONSIDER_EVERY == 0:
            source, candidates = own, others.topk(min(rivals, logits.shape[1] - 1)).indices
        else:
            source, candidates = own, nearest[active, None]

        move, shortest = torch.zeros_like(saved), torch.full_like(logits[:, 0], torch.inf)
        for rival in candidates.T:
            gap = (logits.gather(1, source) - logits.gather(1, rival[:, None]))[:, 0]
            direction = part.confine(-gradient(gap, saved, keep_graph=True))
            direction = direction * torch.where(direction > 0, saved < 1, saved > 0)  # clipped pixels cannot help
            norm = direction.flatten(1).norm(dim=1) + 1e-12
            distance = gap.detach().abs() / norm + 1e-4
            closer = distance < shortest
            move[closer] = (direction * per_image(distance / norm))[closer]
            shortest[closer], nearest[active[closer]] = distance[closer], rival[closer]
        active = active[unfinished]
        current[active] = (current[active] + (1 + overshoot) * move[unfinished]).clamp(0, 1)
    return current
