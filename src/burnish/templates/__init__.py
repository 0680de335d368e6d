"""Chat messages to exact token ids, and back."""
