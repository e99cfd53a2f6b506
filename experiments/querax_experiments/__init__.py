"""The `querax` command: data sets, stored runs and reports."""
