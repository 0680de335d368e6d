"""An episode's policy as an OpenAI endpoint, so that an existing agent can be the episode."""
