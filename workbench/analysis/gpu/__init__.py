"""Kernels on a GPU: which suit the tensor cores, how to map them to threads, and how long they take."""
