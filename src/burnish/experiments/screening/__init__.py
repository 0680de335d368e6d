"""`env screen`: finds the tasks that a policy passes only some of the time."""
