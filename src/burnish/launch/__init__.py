"""Where a run's worker runs, and what watches over it."""
