"""Configs, with Detectron2's keys and defaults."""

from ..utils.compat import also_importable_from
from .configurable import configurable
from .node import CfgNode, get_cfg

__all__ = ["CfgNode", "configurable", "get_cfg"]

also_importable_from(__name__, "config")
