"""The releases of TRL whose private code we know. Everything else in this package works with any TRL 1.x."""

import trl
from packaging.version import Version

_KNOWN_TRL = "1.21"


def check_trl_version(feature: str) -> None:
    """Raise unless the installed TRL is a release whose private code `feature` was tested with.

    A private method that TRL has renamed would simply never be called, and training would go on without it.
    """
    installed = Version(trl.__version__)
    if f"{installed.major}.{installed.minor}" != _KNOWN_TRL:
        raise ImportError(
            f"{feature} relies on private code of TRL {_KNOWN_TRL}, and TRL {installed} is installed. Upgrade "
            f'hf-rlhf-ext, or run: pip install "trl=={_KNOWN_TRL}.*". The rest of hf-rlhf-ext works with this TRL.'
        )
