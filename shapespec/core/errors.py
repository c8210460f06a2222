"""The errors that shapespec raises."""


class ShapeSpecError(Exception):
    """Base of every error of ours."""


class SpecValueError(ShapeSpecError, ValueError):
    """An argument of the right type has a value that makes no sense."""


class SpecTypeError(ShapeSpecError, TypeError):
    """An argument has the wrong type, or a spec is used as if it held values."""


class UsageError(ShapeSpecError):
    """A command was called wrongly or its input can't be read: exit status 2."""


class InconclusiveError(ShapeSpecError):
    """The answer depends on something that shapes don't tell. No fault of the traced code."""


class UnsupportedError(InconclusiveError):
    """The traced code calls something that has no shape rule."""
