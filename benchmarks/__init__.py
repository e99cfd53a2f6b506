"""The measurements that the manual publishes. docs/benchmarks.md says how to repeat them."""
