"""The coefficient of the KL penalty."""


def adapted_kl_coef(coef: float, kl: float, target: float, episodes: int, horizon: int) -> float:
    """The coefficient after `episodes` whose mean KL was `kl` nats a completion (Ziegler et al., 2019)."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return coef * (1 + error * episodes / horizon)
