"""Docker and Podman, through their command-line clients. Modal shares `framing` and `disk`."""

from burnish.envs.sandboxes.containers.sandbox import Docker, Podman

__all__ = ["Docker", "Podman"]
