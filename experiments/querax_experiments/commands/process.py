"""The settings of a process that the `querax` command has to itself.

JAX is imported late, so that `collect_rarely` covers its import and `querax --help` needs none.
"""

import atexit
import contextlib
import gc
import os
import re
from pathlib import Path

# Each device holds its own copy of the weights.
_MOST_CPU_DEVICES = 8
_CACHE_BYTES = 2**30


def collect_rarely() -> None:
    """Imports and tracing make many lasting objects, and each collection would visit them all."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def split_cpu() -> None:
    """Gives each core its own images, unless the user has set the number of devices."""
    import jax

    from querax import memory

    is_forced = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if "JAX_NUM_CPU_DEVICES" not in os.environ and not is_forced:
        jax.config.update("jax_num_cpu_devices", min(memory.cores(), _MOST_CPU_DEVICES))


def share_gpu() -> None:
    """Keeps JAX from reserving three quarters of a GPU, which a PyTorch model may need."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def cache_programs() -> None:
    """Keeps compiled programs on disk, unless the user has chosen a place for them."""
    import jax

    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        jax.config.update("jax_compilation_cache_dir", str(caches / "querax"))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        # Loading a network takes dozens of programs, each of which is quick to compile.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def mend_cache(warning: str) -> bool:
    """Mends the damage that a killed process leaves in the cache, if `warning` is about that.

    JAX itself never replaces an entry, so it would warn in every later run.
    """
    import jax

    found = re.match(r"Error reading persistent compilation cache entry for '(\w+)'", warning)
    if not found:
        return False
    folder = Path(jax.config.values["jax_compilation_cache_dir"] or "")
    # The warning names only the function, so all of its programs go.
    damaged = list(folder.glob(f"{found[1]}-*-cache"))
    with contextlib.suppress(OSError):  # The cache may be read-only.
        for entry in damaged:
            entry.unlink(missing_ok=True)
        return bool(damaged)
    return False
