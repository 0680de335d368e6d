"""A trained adapter in the forms that other tools load."""
