import sys
from pathlib import Path

# `benchmarks` is not installed: it runs from the root of a clone.
sys.path.append(str(Path(__file__).parents[2]))
