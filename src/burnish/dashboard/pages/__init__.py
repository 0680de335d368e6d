"""A module for each page, with its routes. Its template has the same name."""
