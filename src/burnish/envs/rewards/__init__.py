"""Ready-made rewards, and helpers for writing them."""
