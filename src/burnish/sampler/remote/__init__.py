"""Sampling from servers: `burnish serve` or vLLM, through one client."""
