"""How long a supervisor waits, and how often it tries."""

from burnish.config.schema import Config

STALL_SECONDS, LOADING_SECONDS = 600.0, 1800.0
FREE_ATTEMPTS, PAID_ATTEMPTS = 5, 2


def stall_seconds(config: Config, phase: str) -> float:
    """By default an environment's own deadlines come first, since they cost only an episode."""
    chosen: float | None = getattr(config.limits, f"{phase}_seconds")
    deadlines = [settings.timeout_seconds for settings in config.members.values()]
    if phase == "loading":  # they load one after another
        return chosen or max(LOADING_SECONDS, 12 * sum(deadlines))
    return chosen or max(STALL_SECONDS, 4 * max(deadlines) * (phase in ("sampling", "evaluation")))


def max_attempts(config: Config) -> int:
    default = PAID_ATTEMPTS if config.compute.price_per_hour else FREE_ATTEMPTS
    return config.limits.max_attempts or default
