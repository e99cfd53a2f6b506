"""One module for each subcommand, with `define_flags` and `main`. Its docstring is its help."""
