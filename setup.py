"""Maps the source roots to packages; the metadata is in pyproject.toml."""

from setuptools import find_packages, setup

# `models` and `experiments` are only folders: users' pipelines own those import names.
folders = {
    package: root + package.replace(".", "/")
    for root in ("", "models/", "experiments/")
    for package in find_packages(f"./{root}", include=["querax*", "gsbak_jax*", "sparseevo_jax*"])
}
data = ["py.typed", "*.tsv", "*.html", "flagfiles/**/*.flags"]
setup(packages=list(folders), package_dir=folders, package_data={"": data})
