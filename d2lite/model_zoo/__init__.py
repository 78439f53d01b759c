"""The shipped recipes, and the addresses of Detectron2's weights for them."""

from .zoo import get, get_checkpoint_url, get_config, get_config_file

__all__ = ["get", "get_checkpoint_url", "get_config", "get_config_file"]
