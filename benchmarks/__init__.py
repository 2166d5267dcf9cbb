"""Benchmarks. Each compares with a peer in the same run. See docs/performance.md."""
