"""Reads weights from any source that MODEL.WEIGHTS may name. No file gets to run code."""

import codecs
import json
import os
import pickle
import re
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch

from ..config.node import flatten
from ..modeling.pixel_format import expected_by_timm
from ..utils.errors import UserError
from ..utils.file_io import PathManager, StrPath
from .file_format import DamagedFile, read_checkpoint

StateDict = dict[str, torch.Tensor]

_PIXEL_KEYS = ("INPUT.FORMAT", "MODEL.PIXEL_MEAN", "MODEL.PIXEL_STD", "MODEL.RESNETS.STRIDE_IN_1X1")
_CAFFE2_PIXELS = {"INPUT.FORMAT": "BGR", "MODEL.PIXEL_MEAN": [103.53, 116.28, 123.675]}
_CAFFE2_NAME = re.compile(
    r"(?:(?:res_)?conv1|res(?P<stage>\d)_(?P<block>\d+)_branch(?P<branch>1|2[abc]))_(?P<part>w|[bg]n_\w+)"
)
_CAFFE2_LAYERS = {"1": "shortcut", "2a": "conv1", "2b": "conv2", "2c": "conv3"}
_CAFFE2_PARTS = {
    "w": "weight",
    "s": "norm.weight",
    "b": "norm.bias",
    "rm": "norm.running_mean",
    "riv": "norm.running_var",
}


@dataclass
class Weights:
    source: str
    tensors: StateDict
    extras: dict[str, Any] = field(default_factory=dict)  # the rest of the file
    expects: dict[str, Any] = field(default_factory=dict)  # config values that it was trained with

    @property
    def class_count(self) -> int | None:
        """Of an R-CNN. RetinaNet's layer also depends on the anchors, so it does not tell."""
        rows = [
            len(t)
            for name, t in self.tensors.items()
            if re.search(r"box_predictor.*cls_score.bias", name)
        ]
        return len(self.extras.get("class_names", ())) or (rows[0] - 1 if rows else None)


def read_weights(source: StrPath) -> Weights:
    source = os.fspath(source)
    if source.startswith("hf://"):
        return _from_hub(source)
    path = PathManager.get_local_path(
        os.path.expanduser(source).removesuffix("?matching_heuristics=True")
    )
    if not os.path.isfile(path):
        problem = "are a folder, not a file" if os.path.isdir(path) else "do not exist"
        raise UserError(f"the weights {source} {problem}.")
    if path.endswith(".safetensors"):
        return Weights(source, _read_safetensors(path))
    return weights_in(
        _read_pickle(path) if path.endswith(".pkl") else read_checkpoint(path), source
    )


def weights_in(content: dict[str, Any], source: str) -> Weights:
    extras = dict(content)
    key = next(
        (k for k in ("model", "state_dict", "blobs") if isinstance(extras.get(k), dict)), None
    )
    named, extras = (extras.pop(key), extras) if key else (extras, {})
    tensors = {
        str(name).removeprefix("module."): torch.tensor(value)
        if isinstance(value, np.ndarray)
        else value
        for name, value in named.items()
        if isinstance(value, torch.Tensor)
        or (isinstance(value, np.ndarray) and value.dtype.kind in "fiub")
    }
    if "conv1_w" in tensors:
        return Weights(source, _from_caffe2(tensors, source), extras, _CAFFE2_PIXELS)
    config = flatten(extras["config"]) if "format_version" in extras and "config" in extras else {}
    return Weights(
        source, tensors, extras, {key: config[key] for key in _PIXEL_KEYS if key in config}
    )


def _from_hub(source: str) -> Weights:
    from huggingface_hub import hf_hub_download

    owner, name, filename = (*source.removeprefix("hf://").split("/", 2), "", "")[:3]
    try:
        path = hf_hub_download(f"{owner}/{name}", filename or "model.safetensors")
        description = hf_hub_download(f"{owner}/{name}", "config.json") if owner == "timm" else None
    except Exception as error:  # the hub's client raises those of whichever HTTP library it uses
        raise UserError(
            f"cannot download {source}: {str(error).strip().splitlines()[0]}\n"
            "Check the name, as in hf://timm/resnet18.a1_in1k. Offline, give a file's path instead."
        ) from None
    weights = read_weights(path)
    weights.source = source
    if description:
        with open(description, encoding="utf-8") as file:
            weights.expects = expected_by_timm(json.load(file)["pretrained_cfg"])
        if "layer1.0.conv3.weight" in weights.tensors:
            weights.expects["MODEL.RESNETS.STRIDE_IN_1X1"] = False
    return weights


def _read_safetensors(path: str) -> StateDict:
    import safetensors.torch

    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise DamagedFile(f"{path} is damaged ({error}).") from None


class _ArraysOnly(pickle.Unpickler):
    _ALLOWED: ClassVar[dict[tuple[str, str], Any]] = {
        ("numpy", "ndarray"): np.ndarray,
        ("numpy", "dtype"): np.dtype,
        ("numpy.core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],
        ("numpy.core.multiarray", "scalar"): np.float64(0).__reduce__()[0],
        ("numpy.core.numeric", "_frombuffer"): np.empty(1).__reduce_ex__(5)[0],
        ("collections", "OrderedDict"): OrderedDict,
        ("_codecs", "encode"): codecs.encode,  # how protocol 2 writes bytes
    }

    def find_class(self, module: str, name: str) -> Any:
        key = (module.replace("numpy._core", "numpy.core"), name)
        if key not in self._ALLOWED:
            raise PermissionError(f"{module}.{name}")
        return self._ALLOWED[key]


def _read_pickle(path: str) -> dict[str, Any]:
    with open(path, "rb") as file:
        try:
            content = _ArraysOnly(file, encoding="latin1").load()  # Caffe2's are from Python 2
        except PermissionError as wanted:
            raise UserError(
                f"{path} asks to run {wanted}. A .pkl may hold only arrays and plain types."
            ) from None
        except Exception as error:
            raise DamagedFile(f"{path} is damaged, or is not a pickle ({error}).") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}, not a model's weights.")
    return content


def _from_caffe2(blobs: StateDict, source: str) -> StateDict:
    if any(name.startswith(("fpn_", "rpn_", "conv_rpn")) for name in blobs):
        raise UserError(f"{source} is a whole Detectron 1 model. Only its ImageNet backbones load.")
    tensors = {}
    for name, value in blobs.items():
        found = _CAFFE2_NAME.fullmatch(name)
        part = found and _CAFFE2_PARTS.get(re.sub("^[bg]n_", "", found["part"]))
        if not found or not part:
            continue  # the classifier, momentum, or a convolution's unused bias
        layer = "stem.conv1"
        if found["stage"]:
            layer = f"res{found['stage']}.{found['block']}.{_CAFFE2_LAYERS[found['branch']]}"
        tensors[f"{layer}.{part}"] = value
        if found["part"] == "bn_s":  # the statistics are usually folded into the scale and bias
            tensors.setdefault(f"{layer}.norm.running_mean", torch.zeros_like(value))
            tensors.setdefault(f"{layer}.norm.running_var", torch.ones_like(value))
    return tensors


def with_resnet_names(tensors: StateDict) -> StateDict:
    """torchvision's and timm's ResNet names, as a d2lite ResNet's."""
    rules: list[tuple[str, Any]] = [
        (r"^(conv1|bn1)\.", r"stem.\1."),
        (r"^layer(\d)", lambda found: f"res{int(found[1]) + 1}"),
        (r"\.bn(\d)\.", r".conv\1.norm."),
        (r"\.downsample\.0\.", ".shortcut."),
        (r"\.downsample\.1\.", ".shortcut.norm."),
    ]
    renamed = {}
    for name, value in tensors.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        renamed[name] = value
    return renamed
