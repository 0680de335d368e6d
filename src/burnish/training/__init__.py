"""The loop, the rollout driver and evaluation; `worker` wires a run together."""
