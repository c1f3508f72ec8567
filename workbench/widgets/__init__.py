"""The notebook views. Nothing here is imported until something is displayed."""
