"""What a statistic returns: a value with its uncertainty, or the reason that there is none."""


class NotEstimableError(ValueError):
    """The data do not determine this statistic. The message says why, in a few words."""
