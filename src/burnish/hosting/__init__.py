"""Answers OpenAI-style requests for any run, from `burnish serve` processes of its own."""
