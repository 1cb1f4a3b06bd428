"""Convert a dense model's folder into one with indexers."""

from .conversion import convert, converted_config

__all__ = ["convert", "converted_config"]
