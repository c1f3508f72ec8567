"""The MPI target: ranks that run their share of a graph, and the messages between them."""
