"""Speed, memory and the accuracy of estimates. Each module runs as `python -m benchmarks.NAME`."""
