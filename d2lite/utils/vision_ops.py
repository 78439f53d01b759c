"""torchvision.ops, imported on first use. That takes seconds, which a launcher need not spend."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(importlib.import_module("torchvision.ops"), name)
