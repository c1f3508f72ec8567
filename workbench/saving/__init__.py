"""Work that outlives the process: saved workspaces, scripts, recipes and exported files."""
