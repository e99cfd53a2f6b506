import os

import huggingface_hub.constants
import jax
import pytest
from hypothesis import settings

from querax_experiments.catalog import ATTACKS
from querax_experiments.commands import process

jax.config.update("jax_num_cpu_devices", 3)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def private_program_cache(tmp_path_factory):
    """Keeps the commands that tests launch out of the user's cache, but for the hub's files."""
    os.environ.setdefault("HF_HOME", huggingface_hub.constants.HF_HOME)
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def room_for_programs():
    process.free_programs_if_many()


def pytest_configure(config):
    # Compiling is most of the quick tests' time. The slow tests compile as users do.
    if config.option.markexpr == "not slow":
        emitters = " --xla_cpu_use_fusion_emitters=false" * jax.__version__.startswith("0.10.")
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1" + emitters)


# The baselines' lengths are set for 224x224 images, and the toys have 8x8.
TOY_SETTINGS = {
    "square": {"radius": 1.0, "schedule_queries": 1000},
    "simba": {"step_size": 0.05},
    "ppba": {"step_size": 0.005},
}


def toy_attack(name):
    return ATTACKS[name](**TOY_SETTINGS.get(name, {}))


@pytest.fixture(
    params=[
        pytest.param(name, marks=[pytest.mark.slow] * ("baselines" in kind.__module__))
        for name, kind in ATTACKS.items()
    ]
)
def attack_name(request):
    """Every attack, with the baselines among the slow tests."""
    return request.param


@pytest.fixture
def attack(attack_name):
    return toy_attack(attack_name)


@pytest.fixture(params=ATTACKS)
def quick_attack(request):
    """Every attack, in the quick tests."""
    return toy_attack(request.param)
