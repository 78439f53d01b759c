"""Where the shipped recipes are: inside a wheel's package, or at the top of a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_PACKAGED = _PACKAGE / "model_zoo" / "configs"
CONFIGS = _PACKAGED if _PACKAGED.is_dir() else _PACKAGE.parent / "configs"
