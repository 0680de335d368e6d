"""What `burnish env setup` writes. The environments here are copied as they are."""
