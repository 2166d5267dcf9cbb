"""The benchmarks that give the figures in docs/performance.md."""
