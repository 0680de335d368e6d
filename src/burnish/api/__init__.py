"""The Python equivalent of each command. Torch loads only once the cheap checks have passed."""
