"""The tuned decoder's operations in C, compiled on first use. Nothing else needs a compiler."""
