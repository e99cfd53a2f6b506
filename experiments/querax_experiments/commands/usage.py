"""What the commands share in reading their flags."""

import contextlib
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from absl import flags

from querax_experiments.data.text import read_lines, read_number

SHIPPED_FLAGFILES = Path(__file__).parents[1] / "papers" / "flagfiles"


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


def number(name: str, text: str) -> float:
    """Reads the value of the flag `name`, which may be a fraction such as 4/255."""
    try:
        return read_number(text)
    except ValueError as error:
        raise flags.Error(f"--{name}: {error}") from error


def numbers[Number: (int, float)](
    values: flags.FlagValues, name: str, kind: Callable[[str], Number]
) -> list[Number]:
    """Returns the positive numbers in a list flag."""
    items = getattr(values, name)
    with contextlib.suppress(ValueError):
        parsed = [kind(item) for item in items]
        if all(0 < number < math.inf for number in parsed):
            return parsed
    raise flags.Error(f"--{name} takes positive numbers, not {','.join(items)}")


def with_flagfiles(
    arguments: Iterable[str], keep_comments: bool = False, open_files: tuple[Path, ...] = ()
) -> Iterator[str]:
    """Expands flagfiles, which absl would read in the locale's encoding and with their BOM.

    `papers:NAME` is one that comes with querax. Other paths start at the working directory.
    """
    remaining = map(_with_home, arguments)
    for argument in remaining:
        flag, equals, name = argument.partition("=")
        if flag not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        name = name if equals else next(remaining, "")
        shipped = name.removeprefix("papers:")
        path = Path(name) if shipped == name else SHIPPED_FLAGFILES / f"{shipped}.flags"
        if path.resolve() in open_files:
            raise flags.Error(f"the flagfile {path} includes itself")
        lines = filter(None, (line.strip() for line in read_lines(path)))
        kept = (line for line in lines if keep_comments or not line.startswith(("#", "//")))
        yield from with_flagfiles(kept, keep_comments, (*open_files, path.resolve()))


def _with_home(argument: str) -> str:
    """Expands `~`, which a shell leaves as it is in `--flag=~/path`, and never sees in a file."""
    return re.sub(r"(^|(?<==))~[^/,]*", lambda home: os.path.expanduser(home[0]), argument)  # noqa: PTH111
