"""Puts weights into a model, matches their classes by name, and says what did not fit."""

import logging
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..config.class_map import CLASS_MAP
from ..config.reading import settings_of
from ..data.annotations.configuring import with_known_classes
from ..modeling.architectures import config_of, description_of
from ..modeling.pixel_format import as_typed, unmet_expectations
from ..runtime.errors import UserError
from ..runtime.wording import count_of, some_of
from .class_rows import (
    ClassMatch,
    StateDict,
    are_placeholders,
    class_axis,
    heads_without_class_layer,
    layout_of,
    match_names,
    matched_rows,
)
from .comparison import best_fit, layers_of
from .file_format import versions_in, with_versions
from .trained_images import TrainedImages, set_trained_images
from .weights import Weights, with_class_names

logger = logging.getLogger(__name__)


_LEAST_SHARE_OF_A_BACKBONE = 0.75
_MOST_NAMES_IN_A_COMMAND = 12
_EXAMPLE_NAMES = ("FIRST", "SECOND")


def unwrapped(model: nn.Module) -> nn.Module:
    """Returns the model inside a data-parallel wrapper."""
    return model.module if isinstance(model, DistributedDataParallel | nn.DataParallel) else model


def class_names_of(model: nn.Module) -> tuple[str, ...]:
    """Returns the names of a model's classes in the order of its rows, or () if they are unknown.

    They are `MODEL.CLASS_NAMES`, or else the classes of the training sets in its config.
    """
    description, names = description_of(unwrapped(model))
    cfg = config_of(unwrapped(model))
    if cfg is None:
        return names
    if not names:
        with suppress(UserError, OSError):  # a machine that only predicts may lack the data
            names = tuple(with_known_classes(cfg).MODEL.CLASS_NAMES)
    built_for = [settings_of(cfg)[key] for key in description.class_count_keys]
    return names if not built_for or len(names) == built_for[0] else ()


def load_weights(model: nn.Module, weights: Weights, strict: bool) -> None:
    """Loads weights into a model. Where both name their classes, rows are matched by name.

    With `strict`, for predicting and resuming, a layer or class that the weights lack is an error.
    Without, for fine-tuning, it starts afresh.
    """
    _Load(unwrapped(model), weights, strict).run()


class _Load:
    """One call of `load_weights`. The model is changed only once nothing is left to refuse."""

    def __init__(self, model: nn.Module, weights: Weights, strict: bool) -> None:
        self.model, self.weights, self.strict = model, weights, strict
        self.source = weights.source
        self.description, self.given_names = description_of(model)
        self.fit = best_fit(model, weights.tensors, self.description)
        # These stay as the file has them, while their entries in `fit.given` are replaced.
        self.class_tensors = {
            name: self.fit.given[name]
            for name in self.fit.shared
            if layout_of(name, self.description) and self.fit.given[name].dim()
        }
        self.match = self._match_classes()
        self.moved: list[str] = []

    def _match_classes(self) -> ClassMatch | None:
        if self.fit.prefix or not self.weights.class_names:
            return None
        cfg = None if self.strict else config_of(self.model)
        class_map = settings_of(cfg)[CLASS_MAP] if cfg else ()
        return match_names(self.weights.class_names, class_names_of(self.model), class_map)

    def run(self) -> None:
        match = self.match
        if match and not match.is_identity and not (self.strict and match.new):
            self._move_class_rows(match)
        if not self.strict:
            self._adapt_stem()
        self._refuse_a_misfit()
        if self.strict and match and not match.is_identity:
            self._refuse_other_classes(match)
        self._report_layers()
        self._report_classes()
        _copy_into(self.model, self.fit.loadable, self.source)
        set_trained_images(self.model, TrainedImages.stored_in(self.weights.extras))
        self._guard()

    def _move_class_rows(self, match: ClassMatch) -> None:
        for name in self.class_tensors:
            layout = layout_of(name, self.description)
            rows = matched_rows(*self._with_classes_first(name), layout, match) if layout else None
            if rows is not None:
                self.fit.given[name] = rows.movedim(0, class_axis(self.model, name))
                self.moved.append(name)

    def _with_classes_first(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the weights' tensor and the model's, with the axis of the classes first."""
        axis = class_axis(self.model, name)
        return self.class_tensors[name].movedim(axis, 0), self.fit.own[name].movedim(axis, 0)

    def _adapt_stem(self) -> None:
        """Fits a first convolution that was trained on colours to another number of bands."""
        for name in self.fit.reshaped:
            saved, fresh = self.fit.given[name], self.fit.own[name]
            is_colour_stem = fresh.dim() == 4 and saved.shape == (len(fresh), 3, *fresh.shape[2:])
            if not is_colour_stem or name in self.class_tensors:
                continue
            bands = fresh.shape[1]
            if bands > 3 and not self.model.state_dict(keep_vars=True)[name].requires_grad:
                raise UserError(
                    f"{name} is frozen, and {self.source} has filters for only 3 of its {bands} "
                    "bands, so the others would never be used.\nAdd: MODEL.BACKBONE.FREEZE_AT 0"
                )
            is_bgr = self.weights.expects.get("INPUT.FORMAT") == "BGR"
            self.fit.given[name] = _with_bands(saved, bands, is_bgr)
            how = "share their sum" if bands < 3 else "start from them, and from 0 after the third"
            those = f"Those for {count_of(bands, 'band')} {how}"
            logger.info("%s has filters for 3 colours. %s.", self.source, those)

    # What is refused

    def _refuse_a_misfit(self) -> None:
        match, fit = self.match, self.fit
        if not fit.loadable or (self.strict and (fit.problems() or (match and match.new))):
            raise self._error()
        if fit.prefix:
            part = fit.within_backbone()
            total = len(part.loadable) + len(part.missing) + len(part.reshaped) + len(part.unused)
            if len(part.loadable) < _LEAST_SHARE_OF_A_BACKBONE * total:
                raise self._error(part.problems())

    def _refuse_other_classes(self, match: ClassMatch) -> None:
        """Predicting would give some objects the wrong class."""
        if by_position := self._kept_by_position(match):
            raise UserError(by_position)
        has_background = any(layout.extra for layout in self.description.class_layers.values())
        if match.dropped and has_background:
            raise UserError(
                f"the model leaves out {some_of(match.dropped, 8)} of the classes of "
                f"{self.source}, so it would report such objects as one of the others.\n"
                "Leave MODEL.CLASS_NAMES and the class count unset, and choose them with --classes."
            )

    def _error(self, problems: str = "") -> UserError:
        fit, match = self.fit, self.match
        if match and match.new and not (match.may_be_renaming and fit.problems()):
            return UserError(
                f"the weights {self.source} never learned {some_of(map(repr, match.new))}. "
                f"Their classes are {some_of(match.saved, 8)}.\n"
                "To predict those, leave MODEL.CLASS_NAMES and the class count unset. "
                "To learn the others, train first."
                + (f"\n{self._how_to_rename(match)}" if match.may_be_renaming else "")
            )
        advice = "Use the config that they were trained with."
        if fit.prefix:
            advice = "They are a backbone alone. Check MODEL.RESNETS; and to predict, train first."
        elif self._differs_only_in_class_count():
            key = next(iter(self.description.class_count_keys), "the model's")
            count = self.weights.count_classes(self.description) or "theirs"
            advice = f"They have another number of classes. Set {key} to {count}."
        problems = problems or fit.problems()
        return UserError(f"the weights {self.source} do not fit the model.{problems}\n{advice}")

    def _differs_only_in_class_count(self) -> bool:
        reshaped = self.fit.reshaped
        if not reshaped or not set(reshaped) <= set(self.class_tensors):
            return False
        pairs = map(self._with_classes_first, reshaped)
        return all(saved.shape[1:] == fresh.shape[1:] for saved, fresh in pairs)

    # What is said

    def _report_layers(self) -> None:
        fit, source = self.fit, self.source
        if fit.prefix:
            if problems := fit.within_backbone().problems():
                logger.warning("Parts of %s do not fit the backbone:%s", source, problems)
            logger.info(
                "Loaded %s into %s; the other layers start afresh.", source, fit.prefix[:-1]
            )
        elif self._differs_only_in_class_count() and not (fit.missing or fit.unused):
            layers = layers_of(fit.reshaped)
            logger.info(
                "%s has another number of classes, so %s start afresh: %s.",
                source,
                count_of(len(layers), "layer"),
                ", ".join(layers),
            )
        elif problems := fit.problems():
            logger.warning("Parts of %s do not fit; those layers start afresh:%s", source, problems)

    def _report_classes(self) -> None:
        match = self.match
        if match is None:
            self._report_unnamed_classes()
        elif not match.is_identity:
            if self.moved:
                logger.info("Matched the classes of %s by name: %s.", self.source, match.summary())
            if by_position := self._kept_by_position(match):
                logger.warning("%s", by_position)
            elif match.may_be_renaming:
                logger.warning("%s", self._how_to_rename(match))

    def _report_unnamed_classes(self) -> None:
        names = self.given_names
        are_kept = bool(self.class_tensors) and set(self.class_tensors) <= set(self.fit.loadable)
        if are_kept and len(names) > 1 and not are_placeholders(names):
            logger.log(
                logging.INFO if self.strict else logging.WARNING,
                "%s does not name its classes, so they are taken to be %s, in this order. "
                "If they are not, list them in their own order: %s",
                self.source,
                some_of(names, 8),
                self._with_names(_EXAMPLE_NAMES),
            )

    def _how_to_rename(self, match: ClassMatch) -> str:
        names = match.wanted if len(match.wanted) <= _MOST_NAMES_IN_A_COMMAND else _EXAMPLE_NAMES
        return (
            f"If you only renamed classes ({match.renames()}), keep what they learned with: "
            f"{self._with_names(names)}"
        )

    def _with_names(self, names: Sequence[str]) -> str:
        return f"MODEL.WEIGHTS {shlex.quote(with_class_names(self.source, names))}"

    def _kept_by_position(self, match: ClassMatch) -> str:
        """The message for rows that could not be matched by name, or "" if there are none."""
        loaded = [name for name in self.fit.loadable if name in self.class_tensors]
        layers = layers_of(name for name in loaded if name not in self.moved)
        if len(match.saved) == len(match.wanted):
            absent = heads_without_class_layer(self.fit.own, self.description)
            layers += [f"the head that has no {pattern.strip('*')}" for pattern in absent]
        if not layers and (self.moved or self.fit.reshaped or self.fit.missing):
            return ""
        return (
            f"{self.source} was trained on the classes {some_of(match.saved)}, and the model has "
            f"{some_of(match.wanted)}. The rows of {some_of(layers) or 'its layers'} are kept by "
            "position, so they may belong to other classes. To have them matched by name, give the "
            "architecture a describe() that lists them in class_layers."
        )

    def _guard(self) -> None:
        """`DetectionCheckpointer.load` is not told whether training will follow, or predicting."""
        for guard in _guards_of(self.model):
            guard.fresh = []
        fit, match = self.fit, self.match
        fresh = [name for name in (*fit.missing, *fit.reshaped) if name.endswith("weight")]
        if match and (match.may_be_renaming or not match.kept):
            fresh += self.moved
        cfg = None if self.strict else config_of(self.model)
        if fresh:
            _refuse_until_trained(self.model, fresh, self._error())
        elif cfg and (unmet := unmet_expectations(cfg, self.weights.expects)):
            error = UserError(
                f"{self.source} was trained with other settings than the model's config has.\n"
                f"Add: {as_typed(unmet)}"
            )
            _refuse_until_trained(self.model, list(dict(self.model.named_parameters())), error)


def _with_bands(filters: torch.Tensor, bands: int, is_bgr: bool) -> torch.Tensor:
    """From (out, 3, H, W) filters to (out, bands, H, W) ones that respond to grey as they did.

    One or two bands share the sum of the colour filters. With more, the first three bands are
    taken for red, green and blue, and the filters of the others start at zero.
    """
    if bands < 3:
        return filters.sum(1, keepdim=True).repeat(1, bands, 1, 1) / bands
    zeros = filters.new_zeros(len(filters), bands - 3, *filters.shape[2:])
    return torch.cat([filters.flip(1) if is_bgr else filters, zeros], dim=1)


def _copy_into(model: nn.Module, tensors: StateDict, source: str) -> None:
    """Loads tensors that have the model's names and shapes, and verifies that each has arrived."""
    before = model.state_dict()
    samples = {name: _sample(before[name]) for name in tensors if torch.is_tensor(before[name])}
    model.load_state_dict(with_versions(tensors, versions_in(before)), strict=False)
    after = model.state_dict()
    # A module may convert what it is given. It must not leave a tensor as it was.
    lost = [
        name
        for name, sample in samples.items()
        if _sample(after[name]).equal(sample)
        and not after[name].equal(tensors[name].to(after[name]))
    ]
    if lost:
        raise UserError(
            f"{some_of(layers_of(lost), 3)} did not take the weights of {source}, though their "
            "names and shapes fit.\nLook in the model for a load_state_dict, "
            "_load_from_state_dict or hook that renames or drops them."
        )


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """About a thousand of its values, evenly spread, so that no model is held twice."""
    return tensor.flatten()[:: tensor.numel() // 1000 + 1].clone()


# Layers that start afresh must be trained before they predict


@dataclass
class _UntrainedGuard:
    """A forward hook that raises `error` in inference, until a tensor in `fresh` has changed."""

    error: UserError
    fresh: list[str]
    checksum: float

    def __call__(self, model: nn.Module, _inputs: object) -> None:
        if model.training or not self.fresh:
            return
        if _checksum(model, self.fresh) == self.checksum:
            raise self.error
        self.fresh = []


def _refuse_until_trained(model: nn.Module, names: list[str], error: UserError) -> None:
    model.register_forward_pre_hook(_UntrainedGuard(error, names, _checksum(model, names)))


@contextmanager
def unguarded(model: nn.Module) -> Iterator[None]:
    """Lets a model with untrained layers predict during the block, as a dry run needs."""
    paused = [(guard, guard.fresh) for guard in _guards_of(unwrapped(model))]
    for guard, _ in paused:
        guard.fresh = []
    try:
        yield
    finally:
        for guard, fresh in paused:
            guard.fresh = fresh


def _guards_of(model: nn.Module) -> list[_UntrainedGuard]:
    return [hook for hook in model._forward_pre_hooks.values() if isinstance(hook, _UntrainedGuard)]


def _checksum(model: nn.Module, names: list[str]) -> float:
    tensors = model.state_dict()
    return sum(
        float(tensors[name].cpu().double().square().sum()) for name in names if name in tensors
    )
