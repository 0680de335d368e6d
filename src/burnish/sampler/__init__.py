"""Generation: a scheduler without tensors, and the engine that runs it."""
