"""Gathering what is wrong with some input, so that the user hears of it all at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from slidesurv.errors import InputError


@dataclass
class Findings:
    #: Why the input cannot be used.
    problems: list[str] = field(default_factory=list)
    #: What can be used, but may not be what the user meant.
    warnings: list[str] = field(default_factory=list)
    #: What was taken to mean what, as (topic, text).
    reading: list[tuple[str, str]] = field(default_factory=list)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Note the block's refusal, and go on after it."""
        try:
            yield
        except InputError as error:
            self.problems.extend(error.problems)

    def refuse_if_any(self) -> None:
        if self.problems:
            raise InputError(*dict.fromkeys(self.problems))
