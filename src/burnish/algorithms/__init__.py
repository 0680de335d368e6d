"""Each algorithm turns groups of rollouts into targets, and supplies a loss over them."""
