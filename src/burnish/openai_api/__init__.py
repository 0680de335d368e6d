"""OpenAI's HTTP API as plain values, for every endpoint that Burnish offers. Loads no torch."""
