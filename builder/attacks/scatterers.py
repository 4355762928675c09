"""Radar reflectors placed in the scene, under the attributed scattering centre model (Gerry et al., 1999)."""

import math
from dataclasses import dataclass, fields

import torch
from torch import Tensor
from torch.nn import functional as F

from builder.attacks.goal import Best, Goal, gradient
from builder.compute import Model

DOZEN = 12
BAND = 0.65  # the radar's bandwidth in cycles a pixel: chips are usually sampled 1.5 times finer than they resolve
RELATIVE_BAND = 0.06  # the bandwidth over the centre frequency, as in X band at a resolution of 30 cm
LONGEST = 6.0  # pixels
PLACES = 4  # pixels a side, of the cells among which random scatterers are placed


@dataclass
class Scatterers:
    """Each field is N x count."""

    rows: Tensor
    columns: Tensor
    amplitudes: Tensor  # 1 is the brightest pixel
    lengths: Tensor  # across the range, in pixels: 0 for a corner, more for a plate or a dihedral
    exponents: Tensor  # of the frequency: from -1 for a corner's diffraction to 1 for a flat plate

    def image(self, shape: torch.Size, band: float | Tensor = BAND) -> Tensor:
        """The magnitude of their summed echoes. Over a narrow aperture, range and cross-range separate."""
        along, across = (torch.fft.fftfreq(side, device=self.rows.device) for side in shape[2:])
        by_frequency = (1 + RELATIVE_BAND * along / band) ** self.exponents[..., None]
        by_aspect = torch.sinc(self.lengths[..., None] * across)
        down = _focus(by_frequency, along, self.rows, band) * self.amplitudes[..., None]
        return (down.transpose(1, 2) @ _focus(by_aspect, across, self.columns, band)).abs()[:, None]


def _focus(response: Tensor, frequencies: Tensor, centres: Tensor, band: float | Tensor) -> Tensor:
    """One axis of the image: the inverse Fourier transform under a Hamming window, with a peak of 1."""
    window = (0.54 + 0.46 * torch.cos(2 * math.pi * frequencies / band)) * (frequencies.abs() <= band / 2)
    spectrum = response * window
    echo = spectrum * torch.exp(-2j * math.pi * frequencies * centres[..., None])
    return torch.fft.ifft(echo / spectrum.sum(-1, keepdim=True), norm="forward")


def suits_scatterers(images: Tensor) -> bool:
    """Three channels are taken for a camera's."""
    return images.shape[1] != 3


def most_scatterers(images: Tensor) -> int:
    """A dozen would cover a tiny image."""
    return max(1, min(DOZEN, min(images.shape[2:]) // 5))


def scatterers(model: Model, images: Tensor, goal: Goal, *, count: int = DOZEN, steps: int = 12) -> Tensor:
    """Each is put where the gradient promises most. Then `steps` refine the places, strengths and shapes of all."""
    count, width, best = min(count, most_scatterers(images)), images.shape[3], Best(images)
    found = Scatterers(*images.new_zeros(len(fields(Scatterers)), len(images), count))
    allowed = goal.confine(torch.ones_like(images[:, :1])).flatten(1) > 0

    def gain() -> tuple[Tensor, Tensor]:
        saved = goal.render(images, images + found.image(images.shape)).requires_grad_()
        logits = model(saved)
        best.offer(saved, goal.lead(logits))
        return goal.gain(logits), saved

    for index in range(count):
        value, saved = gain()
        promise = _promise(saved.detach(), goal.confine(gradient(value, saved)))
        place = F.avg_pool2d(promise, 3, 1, 1).flatten(1).masked_fill(~allowed, -torch.inf).argmax(1)
        found.rows[:, index], found.columns[:, index], found.amplitudes[:, index] = place // width, place % width, 1

    found = Scatterers(*(values.clone().requires_grad_() for values in vars(found).values()))
    limits = [(0, images.shape[2] - 1), (0, width - 1), (0, 1), (0.01, LONGEST), (-1, 1)]
    rates = 0.3, 0.3, 0.1, 0.5, 0.2
    parameters = list(vars(found).values())
    optimiser = torch.optim.Adam([{"params": [p], "lr": rate} for p, rate in zip(parameters, rates, strict=True)])
    for _ in range(steps + 1):
        slopes = torch.autograd.grad(-gain()[0].sum(), parameters)
        for values, slope in zip(parameters, slopes, strict=True):
            values.grad = slope.nan_to_num()
        optimiser.step()
        for values, (low, high) in zip(parameters, limits, strict=True):
            values.data.clamp_(low, high)
    return best.images


def random_scatterers(images: Tensor, slope: Tensor) -> Tensor:
    """The echoes of up to a dozen, of any resolution, drawn among the places where `slope` promises most."""

    def draw(low: float, high: float, columns: int = 1) -> Tensor:
        return images.new_empty(len(images), columns).uniform_(low, high)

    cells = F.avg_pool2d(_promise(images, slope), PLACES, ceil_mode=True)
    count, per_row = min(most_scatterers(images), cells[0].numel()), cells.shape[3]
    places = (cells * torch.rand_like(cells)).flatten(1).topk(count).indices
    rows, columns = (PLACES * index + draw(0, PLACES - 1, count) for index in (places // per_row, places % per_row))
    is_there = torch.arange(count, device=images.device) < draw(0.15, 1.3) * count
    amplitudes = draw(0.3, 1.2) * draw(0.7, 1, count) * is_there
    found = Scatterers(rows, columns, amplitudes, draw(-LONGEST, LONGEST, count).relu(), draw(-1, 1, count))
    return found.image(images.shape, draw(0.35, 1)[..., None])


def _promise(images: Tensor, slope: Tensor) -> Tensor:
    """What the attacker gains by turning each pixel white."""
    return (slope * (1 - images)).sum(1, keepdim=True)
