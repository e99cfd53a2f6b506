"""Finds the share of a run that this process does."""

import os

import jax
from absl import flags

_LOOPBACK = ("localhost:", "127.", "[::1]:")


def find_shard(values: flags.FlagValues) -> tuple[int, int]:
    """Returns this process's shard, and their count."""
    index, _, count = (values.shard or "0/1").partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise flags.Error(f"--shard must be INDEX/COUNT with INDEX below COUNT, not {values.shard}")
    if not (values.distributed or values.coordinator):
        return int(index), int(count)

    # Processes exchange nothing, and JAX's notice of preemption would swallow SIGTERM.
    jax.config.update("jax_cpu_collectives_implementation", None)
    jax.config.update("jax_enable_preemption_service", False)
    if values.coordinator:
        _meet_at(values.coordinator, int(index), int(count))
    else:
        _meet_on_cluster()
    shard = jax.process_index(), jax.process_count()
    # While they stay connected, the coordinator listens, and one that dies ends all the others.
    jax.distributed.shutdown()
    return shard


def _meet_at(coordinator: str, index: int, count: int) -> None:
    if not coordinator.rpartition(":")[2].isdecimal() or ":" not in coordinator:
        raise flags.Error(f"--coordinator must be HOST:PORT, not {coordinator}")
    if coordinator.startswith(_LOOPBACK):  # JAX would listen on every interface even then.
        os.environ.setdefault("JAX_COORDINATOR_BIND_ADDRESS", coordinator)
    jax.distributed.initialize(coordinator, count, index, cluster_detection_method="deactivate")


def _meet_on_cluster() -> None:
    try:
        jax.distributed.initialize()
    except ValueError as error:
        raise flags.Error(
            f"--distributed found no cluster that JAX knows ({error}); give each process a --shard"
        ) from error
