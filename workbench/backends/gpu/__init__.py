"""The GPU backend: generated CUDA, compiled by NVRTC and run as CUDA graphs on CuPy's memory and streams."""
