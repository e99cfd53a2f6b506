import os
import signal

import huggingface_hub.constants
import jax
import pytest
from hypothesis import settings
from jax._src import compiler

from querax import compiling
from querax_experiments.catalog import ATTACKS

jax.config.update("jax_num_cpu_devices", 3)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores Ctrl-C.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
# The hub's client overflows on a timeout of weeks, which some environments set to mean none.
HUB_TIMEOUT = min(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)
huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT = HUB_TIMEOUT
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(HUB_TIMEOUT)


@pytest.fixture(autouse=True, scope="session")
def private_program_cache(tmp_path_factory):
    """Caches compiled programs on disk as the command does, but not in the user's cache."""
    shared = tmp_path_factory.getbasetemp()
    shared = shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared
    programs = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(shared / "programs"))
    jax.config.update("jax_compilation_cache_dir", programs)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)
    os.environ.setdefault("HF_HOME", huggingface_hub.constants.HF_HOME)
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


def is_known(option, value):
    try:
        jax.jit(lambda: 0, compiler_options={option: value})()
    except jax.errors.JaxRuntimeError:
        return False
    return True


# Compiling takes nearly all of the quick tests' time, and these options more than halve it.
HASTY_COMPILER = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}
# Releases of JAX differ in their options. XLA also reads its flags now, before a test changes them.
HASTY_COMPILER = {name: value for name, value in HASTY_COMPILER.items() if is_known(name, value)}
hasty_tests = set()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """The contract suite and the slow tests compile as users' programs do, and the rest hastily."""
    if item.path.stem == "test_contract" or item.get_closest_marker("slow"):
        if hasty_tests:
            compiling._program.cache_clear()
            hasty_tests.clear()
        return (yield)
    hasty_tests.add(item.nodeid)
    usual = compiler.get_compile_options

    def hasty(*arguments, **options):
        return usual(*arguments, **options | {"env_options_overrides": dict(HASTY_COMPILER)})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "get_compile_options", hasty)
        # This process has read its flags already. Those that it starts must round as it does.
        flags = (f"--{name}={str(value).lower()}" for name, value in HASTY_COMPILER.items())
        patch.setenv("XLA_FLAGS", " ".join(flags))
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Gives tests that share compiled programs to one worker."""
    for item in items:
        attack = getattr(item, "callspec", None) and item.callspec.params.get("attack_name")
        item.add_marker(pytest.mark.xdist_group(attack or item.path.stem))


def rough_logits(images):
    """A surrogate for the toys, whose slopes are off by an amount that depends on the image."""
    import toys  # It starts JAX, so it cannot come before the number of devices is set.

    pixels = images.reshape(len(images), -1, 1) - 0.5
    slopes, waves = (
        toys.weights(images.shape[1:], seed)[None].astype("float32") for seed in (1, 3)
    )
    return (pixels * slopes + jax.numpy.sin(9 * pixels * waves) / 9).sum(axis=1)


# The baselines' lengths are set for 224x224 images, and the toys have 8x8.
TOY_SETTINGS = {
    "square": {"radius": 1.0, "schedule_queries": 1000},
    "gfcs": {
        "surrogate": (rough_logits, lambda images: rough_logits(0.9 * images)),
        "radius": 1.5,
        "step_size": 0.1,
    },
    "fmn": {"steps": 500},
    "square_linf": {"radius": 0.08, "first_area": 0.3, "schedule_queries": 10_000},
    "brusle": {"pixels": 24},
    "simba": {"step_size": 0.05},
    "ppba": {"step_size": 0.005},
}


@pytest.fixture(params=ATTACKS, scope="module")
def attack_name(request):
    """Every attack. The scope keeps one attack's tests together."""
    return request.param


@pytest.fixture
def attack(attack_name):
    return ATTACKS[attack_name](**TOY_SETTINGS.get(attack_name, {}))
