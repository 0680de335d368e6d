"""The tuned decoder, its LoRA adapters, and where its weights come from."""
