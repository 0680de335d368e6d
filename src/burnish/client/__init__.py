"""What commands do after `burnish login`. Nothing here loads torch."""
