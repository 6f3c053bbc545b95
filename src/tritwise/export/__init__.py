"""Write any model that tritwise loads, or one in memory, as a GGUF file."""

from tritwise.export.conversion import Conversion, convert

__all__ = ["Conversion", "convert"]
