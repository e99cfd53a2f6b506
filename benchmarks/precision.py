"""Measures what 8-bit images and imprecise models cost in distance, on ResNet-20."""

from typing import Any

import jax
import jax.numpy as jnp
from absl import app, flags
from jaxtyping import Array

import comparison
import querax
import suites
from gsbak_jax import AdaptiveGSBAK
from querax.types import Images

IMAGES = flags.DEFINE_integer("images", 24, "How many cases of each suite.")


def rounded_logits(model: Any, images: Images) -> Array:
    return jnp.round(model(images), 2)


def rounded_input(model: Any, images: Images) -> Array:
    return model(jnp.round(images * 255) / 255)


def bfloat16_input(model: Any, images: Images) -> Array:
    return model(images.astype(jnp.bfloat16))


def conditions(attack: querax.Attack, model: Any) -> dict[str, dict[str, Any]]:
    """Returns the arguments of `suites.measure` for each condition that suits the attack."""
    found: dict[str, dict[str, Any]] = {"`quantize=True`": {"quantize": True}}
    if isinstance(attack, AdaptiveGSBAK):
        halved = jax.tree.map(lambda parameter: parameter.astype(jnp.bfloat16), model)
        for name, apply, parameters in [
            ("bfloat16 model", bfloat16_input, halved),
            ("logits rounded to 2 decimals", rounded_logits, model),
            ("model that rounds its input to 8 bits", rounded_input, model),
        ]:
            found[name] = {"model": querax.JaxModel(apply, parameters), "tag": name}
    return found


def main(_: list[str]) -> None:
    rows = []
    for suite in suites.load_suites("resnet20_(untargeted_k1(_f1)?|targeted_k3_f1)$"):
        suite, budget = suite.first(IMAGES.value), suite.budgets[-1] // 4
        attacks = [suite.adaptive_attack, suite.published_attack]
        for attack in attacks[: 1 if suite.goal.is_targeted or suite.paper != "gsbak" else 2]:
            plain = suites.measure(attack, suite, 0, budget=budget)
            for name, options in conditions(attack, suites.load_model(suite.model)).items():
                distances = suites.measure(attack, suite, 0, budget=budget, **options).distance
                rows.append(
                    {
                        "Attack": type(attack).__name__,
                        "Suite": suite.title,
                        "Queries": budget,
                        "Condition": name,
                        "Distance / float32's": comparison.paired_ratio(
                            distances[None], plain.distance
                        ),
                        "Solved": comparison.successes(distances),
                        "In float32": comparison.successes(plain.distance),
                    }
                )
    comparison.print_table(rows)


if __name__ == "__main__":
    app.run(main)
