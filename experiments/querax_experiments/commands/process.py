"""The JAX settings of a process that the `querax` command has to itself."""

import os
from pathlib import Path

import jax

from querax import memory

# Each device holds its own copy of the weights.
_MOST_CPU_DEVICES = 8
_CACHE_BYTES = 2**30


def split_cpu() -> None:
    """Gives each core its own images, unless the user has set the number of devices."""
    is_forced = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if "JAX_NUM_CPU_DEVICES" not in os.environ and not is_forced:
        jax.config.update("jax_num_cpu_devices", min(memory.cores(), _MOST_CPU_DEVICES))


def cache_programs() -> None:
    """Keeps compiled programs on disk, unless the user has chosen a place for them."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        jax.config.update("jax_compilation_cache_dir", str(caches / "querax"))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
