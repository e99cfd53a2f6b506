"""The papers' experiments: their flagfiles, and the tables and figures made from their runs."""
