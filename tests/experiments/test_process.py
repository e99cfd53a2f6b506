"""What the command asks of JAX: its cache of programs, its memory and its cluster."""

import os
import warnings
from unittest import mock

import jax
import pytest
from absl import flags
from jax.experimental.compilation_cache import compilation_cache

from querax_experiments import cli
from querax_experiments.commands import attack, process, usage


@pytest.fixture
def environment():
    with mock.patch.dict(os.environ):
        yield os.environ


@pytest.fixture
def cache(tmp_path, environment):
    """Is the command's own cache, which the tests otherwise replace."""
    names = "compilation_cache_dir", "compilation_cache_max_size"
    names = [f"jax_{name}" for name in (*names, "persistent_cache_min_compile_time_secs")]
    before = {name: getattr(jax.config, name) for name in names}
    environment.pop("JAX_COMPILATION_CACHE_DIR")
    environment["XDG_CACHE_HOME"] = str(tmp_path)
    process.cache_programs()
    compilation_cache.reset_cache()
    yield tmp_path / "querax"
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def compile_as_the_command_does(factor):
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = cli._show_warning
        jax.jit(lambda x: x * factor)(1.0)


def test_a_cut_entry_of_the_cache_is_replaced(cache, caplog):
    compile_as_the_command_does(2)
    (entry,) = cache.glob("*-cache")
    entry.write_bytes(entry.read_bytes()[:50])
    compile_as_the_command_does(2)
    assert entry.stat().st_size > 50
    assert not caplog.text


def test_an_entry_without_its_time_of_use_does_not_block_the_cache(cache, caplog):
    compile_as_the_command_does(2)
    (entry,), (time_of_use,) = cache.glob("*-cache"), cache.glob("*-atime")
    time_of_use.unlink()
    compile_as_the_command_does(3)
    assert len(set(cache.glob("*-cache")) - {entry}) == 1
    assert not caplog.text


@pytest.mark.parametrize(("chosen", "expected"), [(None, "false"), ("true", "true")])
def test_jax_reserves_no_gpu_memory_unless_the_user_asks(environment, chosen, expected):
    environment.pop(name := "XLA_PYTHON_CLIENT_PREALLOCATE", None)
    environment.update({name: chosen} if chosen else {})
    process.share_gpu()
    assert environment[name] == expected


def find_shard(*arguments):
    values = usage.new_flags(attack.define_flags)
    values(["querax", *arguments])
    return attack.find_shard(values)


@pytest.fixture
def cluster(monkeypatch, environment):
    """Stands in for `jax.distributed`, so that nothing listens or connects."""
    environment.pop("JAX_COORDINATOR_BIND_ADDRESS", None)
    monkeypatch.setattr(jax, "distributed", mock.create_autospec(jax.distributed))
    monkeypatch.setattr(jax.config, "update", mock.Mock())
    return jax.distributed


@pytest.mark.parametrize(
    ("flag", "address"),
    [
        ("--distributed", None),
        ("--coordinator=first:7000", None),
        ("--coordinator=localhost:7000", "localhost:7000"),
    ],
)
def test_processes_part_once_they_know_their_shards(cluster, flag, address):
    assert find_shard(flag) == (0, 1)
    assert [name for name, *_ in cluster.mock_calls] == ["initialize", "shutdown"]
    assert os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") == address


def test_distributed_says_what_to_do_without_a_cluster(cluster):
    cluster.initialize.side_effect = ValueError("coordinator_address should be defined.")
    with pytest.raises(flags.Error, match="give each process a --shard"):
        find_shard("--distributed")
