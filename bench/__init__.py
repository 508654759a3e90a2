"""Benchmarks, each as a ratio to a peer in the same run. Run them with ``make bench``."""
