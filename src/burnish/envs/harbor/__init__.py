"""Tasks in Harbor's format, played by a shell agent in a sandbox."""
