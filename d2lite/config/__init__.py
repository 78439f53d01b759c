"""Configs, with Detectron2's keys and defaults."""

from .configurable import configurable
from .node import CfgNode, get_cfg

__all__ = ["CfgNode", "configurable", "get_cfg"]
