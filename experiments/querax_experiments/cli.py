"""The `querax` command."""

import errno
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Sequence

from absl import flags

from querax_experiments.commands import process, usage

_COMMANDS = {
    "demo": "attack a photograph with both kinds of attack, and draw the results",
    "attack": "attack a folder of images, or resume doing so",
    "report": "turn runs into tables, curves and a web page",
    "verify": "evaluate a run's successes again",
    "experiment": "rerun a table or figure of the papers",
    "train": "train or fine-tune a classifier",
}
_USAGE = "usage: querax COMMAND [--help]\n\n" + "\n".join(
    f"  {name:12}{purpose}" for name, purpose in _COMMANDS.items()
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. A user's mistake ends in one line."""
    owns_process = arguments is None
    name, *arguments = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("help", "--help", "-h"):
        print(_USAGE)
        return 0
    if name not in _COMMANDS:
        return _fail(f"unknown command {name!r}; choose from {', '.join(_COMMANDS)}", 2)
    if owns_process:
        process.collect_rarely()
        process.split_cpu()
        process.share_gpu()
        process.cache_programs()
    command = importlib.import_module(f"querax_experiments.commands.{name}")
    values = usage.new_flags(command.define_flags)
    if {"--help", "-h"} & set(arguments):
        print(f"{command.__doc__}\n{values.get_help(include_special_flags=True)}")
        return 0
    logging.basicConfig(format="querax: %(message)s", force=True)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return command.main(values, values(["querax", *usage.with_flagfiles(arguments)])[1:])
    except KeyboardInterrupt:
        resumes = name in ("attack", "experiment", "train")
        return _fail("interrupted" + "; the same command resumes the run" * resumes, 130)
    except (flags.Error, ValueError, OSError, MemoryError) as error:
        if os.environ.get("QUERAX_TRACEBACK"):
            raise
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return _fail(f"{error}; make room, and repeat the command to go on", 1)
        return _fail(str(error), 2 if isinstance(error, flags.Error) else 1)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    if not process.mend_cache(str(message)):
        logging.warning("%s", message)


def _fail(message: str, status: int) -> int:
    print("querax:", " ".join(message.split()), file=sys.stderr)
    return status
