"""Whatever compiles and measures in order to decide."""
