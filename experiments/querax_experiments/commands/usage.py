"""What the commands share in reading their flags."""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from absl import flags

from querax_experiments.data.text import read_lines

Number = TypeVar("Number", int, float)


def new_flags(define: Callable[[flags.FlagValues], None]) -> flags.FlagValues:
    values = flags.FlagValues()
    values.set_gnu_getopt()
    define(values)
    return values


def require(values: flags.FlagValues, stray: list[str], *names: str) -> None:
    """Raises if there is a stray argument, or one of these flags is not given."""
    if stray:
        raise flags.Error(f"unexpected argument {stray[0]!r}; flags look like --name=value")
    for name in names:
        if not values[name].value:
            raise flags.Error(f"--{name} is required")


def numbers(values: flags.FlagValues, name: str, kind: Callable[[str], Number]) -> list[Number]:
    """Returns the positive numbers in a list flag."""
    items = getattr(values, name)
    message = f"--{name} takes positive numbers, not {','.join(items)}"
    try:
        parsed = [kind(item) for item in items]
    except ValueError as error:
        raise flags.Error(message) from error
    if not all(0 < number < math.inf for number in parsed):
        raise flags.Error(message)
    return parsed


def with_flagfiles(arguments: Iterable[str], open_files: tuple[Path, ...] = ()) -> Iterator[str]:
    """Expands flagfiles, which absl would read in the locale's encoding and with their BOM."""
    remaining = iter(arguments)
    for argument in remaining:
        flag, equals, name = argument.partition("=")
        if flag not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        path = Path(name if equals else next(remaining, ""))
        if path.resolve() in open_files:
            raise flags.Error(f"the flagfile {path} includes itself")
        lines = (line.strip() for line in read_lines(path))
        kept = (line for line in lines if line and not line.startswith(("#", "//")))
        yield from with_flagfiles(kept, (*open_files, path.resolve()))
