"""An environment kept in a run's folder, so that later edits to its source cannot reach the run."""
