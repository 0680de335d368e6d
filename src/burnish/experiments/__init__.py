"""Work that spans many episodes or runs: screening."""
