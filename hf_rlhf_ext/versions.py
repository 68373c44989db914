"""Every format of ours carries a version."""


def check_version(found: int, known: int, what: object) -> None:
    """Refuse a file that a later release wrote. `what` names it for the user."""
    if found > known:
        raise ValueError(f"{what} has format {found}; upgrade hf-rlhf-ext to read it.")
