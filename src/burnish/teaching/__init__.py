"""A teacher's view of the student's replies."""
