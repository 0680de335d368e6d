"""The parts of `burnish.predict`."""
