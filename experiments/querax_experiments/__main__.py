"""Makes `python -m querax_experiments` the `querax` command."""

import sys

from querax_experiments.cli import main

sys.exit(main())
