"""Moves the rows of class-shaped layers, so that each class keeps what it learned."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import nn

from ..config.class_map import groups_of
from ..data.annotations.classes import NAMELESS, find_class
from ..modeling.architectures import ClassRows, ModelDescription
from ..runtime.wording import count_of, some_of

StateDict = dict[str, torch.Tensor]


@dataclass(frozen=True)
class ClassMatch:
    """Says where each of a model's classes is among the classes of some weights.

    Args:
        saved: the weights' class names, in the order of their rows.
        wanted: the model's class names, in the order of its rows.
        sources: for each of `wanted`, its index in `saved`, or None if it is new.
    """

    saved: tuple[str, ...]
    wanted: tuple[str, ...]
    sources: tuple[int | None, ...]

    @property
    def kept(self) -> list[str]:
        """The model's classes that the weights have too."""
        return [name for name, source in zip(self.wanted, self.sources) if source is not None]

    @property
    def new(self) -> list[str]:
        """The model's classes that the weights lack."""
        return [name for name, source in zip(self.wanted, self.sources) if source is None]

    @property
    def dropped(self) -> list[str]:
        """The weights' classes that the model lacks."""
        used = set(self.sources)
        return [name for index, name in enumerate(self.saved) if index not in used]

    @property
    def is_identity(self) -> bool:
        """Whether both have the same classes in the same order."""
        return self.sources == tuple(range(len(self.saved)))

    @property
    def may_be_renaming(self) -> bool:
        """Whether the only difference is that some positions have another name."""
        in_place = all(source in (None, index) for index, source in enumerate(self.sources))
        return bool(self.new) and in_place and len(self.saved) == len(self.wanted)

    def renames(self) -> str:
        """Returns "'old' as 'new'" for each position whose name differs."""
        by_position = zip(self.saved, self.wanted, self.sources)
        return some_of(f"{old!r} as {new!r}" for old, new, source in by_position if source is None)

    def summary(self) -> str:
        """Returns a phrase that lists the classes that were kept, are new and were dropped."""
        groups = {"kept": self.kept, "new and untrained": self.new, "dropped": self.dropped}
        return "; ".join(
            f"{count_of(len(names), 'class')} {fate} ({some_of(names, 8)})"
            for fate, names in groups.items()
            if names
        )


def match_names(
    saved: Sequence[str], wanted: Sequence[str], class_map: Sequence[str] = ()
) -> ClassMatch | None:
    """Matches classes by name. Returns None if either side has no real names to go by.

    A class that `class_map` renames or merges, and `saved` lacks, takes its first saved member.
    """
    members = {} if are_placeholders(saved) else groups_of(class_map)

    def source_of(name: str) -> int | None:
        found = (find_class(each, saved) for each in (name, *members.get(name, ())))
        return next((index for index in found if index is not None), None)

    sources = tuple(
        index if saved[index : index + 1] == wanted[index : index + 1] else source_of(name)
        for index, name in enumerate(wanted)
    )
    match = ClassMatch(tuple(saved), tuple(wanted), sources)
    unnamed = [names for names in (saved, wanted) if are_placeholders(names)]
    # Numbers count as names where the other side has them too, as with digits in another order.
    return None if len(unnamed) == 2 or (unnamed and not match.kept) else match


def are_placeholders(names: Sequence[str]) -> bool:
    """Returns whether class names are absent, or only what d2lite gives labels that have none."""
    return tuple(names) in ((NAMELESS,), tuple(map(str, range(len(names)))))


def layout_of(name: str, description: ModelDescription) -> ClassRows | None:
    """Returns how a tensor's rows belong to classes, or None if they do not."""
    layouts = description.class_layers.items()
    return next((layout for pattern, layout in layouts if _is_in(name, pattern)), None)


def _is_in(name: str, pattern: str) -> bool:
    return fnmatchcase(name.rpartition(".")[0], pattern) or fnmatchcase(name, pattern)


def class_axis(model: nn.Module, name: str) -> int:
    """Returns the axis of a tensor that runs over its layer's output channels."""
    layer, _, part = name.rpartition(".")
    is_transposed = getattr(dict(model.named_modules()).get(layer), "transposed", False)
    return 1 if is_transposed and part == "weight" else 0


def heads_without_class_layer(names: Collection[str], description: ModelDescription) -> list[str]:
    """Returns the described layers that a model lacks, though it has the head that holds them.

    A user's own head may give its class-shaped layer another name, and then it cannot be matched.
    """
    return [
        pattern
        for pattern in description.class_layers
        if not any(_is_in(name, pattern) for name in names)
        and any(fnmatchcase(name, pattern.rpartition(".")[0] + ".*") for name in names)
    ]


def count_from_shapes(tensors: StateDict, description: ModelDescription) -> int | None:
    """Returns the number of classes of the first described layer whose shape tells it."""
    for pattern, layout in description.class_layers.items():
        found = [each for name, each in tensors.items() if _is_in(name, pattern) and each.dim()]
        if found and layout.groups:
            bias_or_weight = min(found, key=torch.Tensor.dim)
            count = (len(bias_or_weight) // layout.groups - layout.extra) // layout.per_class
            return count if count > 0 and _groups(bias_or_weight, count, layout) else None
    return None


def matched_rows(
    saved: torch.Tensor, fresh: torch.Tensor, layout: ClassRows, match: ClassMatch
) -> torch.Tensor | None:
    """Returns a copy of `fresh` in which kept classes and the background have their saved rows.

    The result is None if the two tensors differ in more than their classes.

    Args:
        saved: the (rows, ...) tensor in the weights.
        fresh: the (rows, ...) tensor in the model, which supplies the rows of new classes.
        layout: how the rows of both belong to classes.
        match: the classes of both.
    """
    groups = _groups(fresh, len(match.wanted), layout)
    same_groups = groups == _groups(saved, len(match.saved), layout)
    if not groups or not same_groups or saved.shape[1:] != fresh.shape[1:]:
        return None
    result = fresh.detach().to("cpu", copy=True)
    old, new = (tensor.unflatten(0, (groups, -1)) for tensor in (saved, result))
    width = layout.per_class
    for target, source in enumerate(match.sources):
        if source is not None:
            new.narrow(1, target * width, width).copy_(old.narrow(1, source * width, width))
    new[:, len(match.wanted) * width :] = old[:, len(match.saved) * width :]
    return result


def _groups(tensor: torch.Tensor, classes: int, layout: ClassRows) -> int | None:
    """Returns the number of groups of rows, or None if the tensor does not have this layout."""
    groups, left_over = divmod(len(tensor), classes * layout.per_class + layout.extra)
    return groups if groups and not left_over and layout.groups in (None, groups) else None
