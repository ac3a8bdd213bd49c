"""This package's exception type."""


class EnvError(ValueError):
    """An environment cannot be loaded, described or solved."""
