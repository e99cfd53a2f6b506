"""The JAX settings of a process that the `querax` command has to itself."""

import os
from pathlib import Path

import jax

from querax import memory

# Each device holds its own copy of the weights.
_MOST_CPU_DEVICES = 8
_CACHE_BYTES = 2**30
# Linux allows 65,530 by default, and an attack's programs take over a thousand on a CPU.
_MOST_MEMORY_MAPS = 30_000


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


def memory_maps() -> int:
    """Counts this process's memory maps, on a system that lists them."""
    listing = Path("/proc/self/maps")
    return listing.read_bytes().count(b"\n") if listing.exists() else 0


def free_programs_if_many() -> None:
    """JAX keeps every compiled program, and crashes when they use up the memory maps."""
    if memory_maps() > _MOST_MEMORY_MAPS:
        jax.clear_caches()
