"""An OpenAI-compatible server: one base model, and any number of adapters on it."""
