"""The one set of weights in a checkpoint that fits the model."""

import re
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from builder.progress import note
from builder.subject.unpickling import read_tensors
from sdk.errors import GuardError

State = dict[str, Tensor]

TOP_LEVEL = "."  # the name of weights that lie under no key
COUNTERS = ("num_batches_tracked", "total_ops", "total_params")  # batch norm's, and those that profilers leave
RENAMED = (
    (r"(denselayer\d+\.(norm|conv))\.([12])\.", r"\1\3."),  # torchvision's published DenseNets
    (r"parametrizations\.weight\.original0$", "weight_g"),  # the two forms of weight_norm
    (r"parametrizations\.weight\.original1$", "weight_v"),
)


def load_weights(model: nn.Module, path: Path, adapt_ends: bool = False, key: str | None = None) -> None:
    """With `adapt_ends`, the input channels and the number of classes follow the checkpoint."""
    saved = _renamed(read_tensors(path))
    if not saved:
        raise GuardError(f"{path} holds no state dict. Its other objects are never built, as they could run code.")
    own = model.state_dict()
    own_names = dict(zip(_renamed(own), own, strict=True))
    sets = _weight_sets(saved, [name for name in own_names if not name.endswith(COUNTERS)])
    if key is not None:
        buffers = _renamed(dict(model.named_buffers())).keys()
        spare = {name: state[name] for state in reversed(sets.values()) for name in buffers if name in state}
        sets = {place: spare | state for place, state in _named(sets, key, path).items()}  # an average may lack them
    problems = {place: _misfit(model, own_names, state, adapt_ends) for place, state in sets.items()}
    fitting = {place: state for place, state in sets.items() if not problems[place]}
    if not fitting:
        nearest = min(problems.values(), key=len, default=["few of its names are the model's"])
        raise GuardError(
            f"{path} does not fit the model: {'; '.join(nearest[:4])}{' ...' * (len(nearest) > 4)}. If you changed the "
            "architecture, pass --model file.py:factory."
        )
    place, state = next(iter(fitting.items()))
    learned = [name for name in _renamed(dict(model.named_parameters())) if name in state]
    rivals = [other for other, weights in sets.items() if _differs(state, weights, learned)]
    if rivals:
        raise GuardError(
            f"{path} holds several sets of weights: {', '.join([place, *rivals])}. Choose the one that you serve with "
            "--weights-key."
        )
    chosen = {own_names[name]: value for name, value in state.items() if name in own_names}
    for name, value in chosen.items():
        if adapt_ends and value.shape != own[name].shape:
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, nn.Parameter(torch.empty(value.shape)))
    own.update(chosen)  # it carries the modules' versions, which some of them insist on
    model.load_state_dict(own)
    if unused := [name for name in state if name not in own_names and not name.endswith(COUNTERS)]:
        note(f"The model has no use for {len(unused)} entries of the checkpoint, such as {unused[0]!r}.")


def _plain(name: str) -> str:
    """Without what DataParallel and torch.compile add."""
    return re.sub(r"(?<![^.])(module|_orig_mod)\.", "", name)


def _renamed(state: State) -> State:
    """Under names that do not depend on wrappers, or on the release that saved them."""
    for pattern, replacement in RENAMED:
        state = {re.sub(pattern, replacement, name): value for name, value in state.items()}
    unwrapped = {_plain(name): value for name, value in state.items()}
    return unwrapped if len(unwrapped) == len(state) else state


def _weight_sets(saved: State, needed: list[str]) -> dict[str, State]:
    """What lies under each key or prefix that has at least half of the model's entries."""
    ends = needed[:1] + needed[-1:]
    prefixes = {name.removesuffix(end): None for name in saved for end in ends if f".{name}".endswith(f".{end}")}
    return {
        prefix[:-1] or TOP_LEVEL: {name.removeprefix(prefix): saved[name] for name in saved if name.startswith(prefix)}
        for prefix in prefixes
        if 2 * sum(prefix + name in saved for name in needed) >= len(needed)
    }


def _named(sets: dict[str, State], key: str, path: Path) -> dict[str, State]:
    """By the whole name, or by a part of it."""
    wanted = _plain(key.strip(".") + ".")[:-1] or TOP_LEVEL
    for matches in (str.__eq__, lambda place, part: f".{part}." in f".{place}."):
        if found := {place: state for place, state in sets.items() if matches(place, wanted)}:
            return found
    raise GuardError(f"{path} has no weights under {key!r}. --weights-key takes {', '.join(sets) or 'none here'}.")


def _misfit(model: nn.Module, own_names: dict[str, str], state: State, adapt_ends: bool) -> list[str]:
    """Entries beside the model are harmless. Extra ones inside it belong to a deeper network."""
    own, problems = model.state_dict(), []
    for name, full_name in own_names.items():
        if name not in state:
            problems += [f"it lacks {name}"] * (not name.endswith(COUNTERS))
        elif not is_lazy(own[full_name]):
            shape, saved = own[full_name].shape, state[name].shape
            if shape != saved and not (adapt_ends and _is_end(model, shape, saved)):
                problems.append(f"{name} is {tuple(saved)}, not {tuple(shape)}")
    parts = {_part(name) for name in own_names}
    known = own_names.keys() | _renamed(dict(model.named_buffers())).keys()
    extra = [name for name in state if _part(name) in parts and name not in known and not name.endswith(COUNTERS)]
    return problems + [f"the model has no {name}" for name in extra]


def _part(name: str) -> str:
    """The model's part that an entry belongs to. layer4 and layer5 count as one."""
    return name.partition(".")[0].rstrip("0123456789")


def _is_end(model: nn.Module, own: torch.Size, saved: torch.Size) -> bool:
    takes_image = len(own) == 4 and own[1] == 3 and saved == (own[0], *saved[1:2], *own[2:])
    gives_classes = len(own) > 0 and own[0] == getattr(model, "num_classes", 1000) and saved[1:] == own[1:]
    return takes_image or gives_classes


def _differs(state: State, other: State, learned: list[str]) -> bool:
    """Whether `other` has the same parameters with other values. An average often comes without the buffers."""
    if not all(name in other and other[name].shape == state[name].shape for name in learned):
        return False
    return any(not torch.equal(other[name], state[name]) for name in learned)
