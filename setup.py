"""Maps the source roots to packages; the metadata is in pyproject.toml."""

from setuptools import find_packages, setup

# `models` and `experiments` are only folders: users' pipelines own those import names.
setup(
    packages=[
        *find_packages(include=["querax*", "gsbak_jax*", "sparseevo_jax*"]),
        *find_packages("models"),
        *find_packages("experiments"),
    ],
    package_dir={
        "querax": "querax",
        "gsbak_jax": "gsbak_jax",
        "sparseevo_jax": "sparseevo_jax",
        "querax_models": "models/querax_models",
        "querax_experiments": "experiments/querax_experiments",
    },
    package_data={"": ["py.typed", "*.tsv", "*.html", "flagfiles/*.flags"]},
)
