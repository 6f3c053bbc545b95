"""Everything that tritwise raises on purpose."""


class TritwiseError(Exception):
    """Base of all tritwise errors."""


class ArgumentError(TritwiseError, ValueError):
    """An argument has a value that the call cannot honour."""


class ShapeError(ArgumentError):
    """Shapes or lengths do not fit together."""


class DTypeError(TritwiseError, TypeError):
    """An argument has the wrong type or element type."""


class FormatError(TritwiseError, ValueError):
    """Bytes do not hold the format that they should, or a format cannot hold the matrix."""


class ModelError(TritwiseError, ValueError):
    """A checkpoint is missing, damaged, or of a kind that cannot be run correctly."""


class DeviceError(TritwiseError, ValueError):
    """A device is missing, lost or out of memory, or operands lie on different devices."""
