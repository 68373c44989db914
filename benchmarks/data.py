"""Where the public data files are, for benchmarks and tests. CONTRIBUTING.md says where to download each of them."""

import os
from pathlib import Path

DATA = Path(os.environ.get("HF_RLHF_EXT_DATA") or Path(__file__).parents[2] / "shared" / "data").absolute()
MISSING_DATA = f"the public data files are not in {DATA}. Set HF_RLHF_EXT_DATA to their folder: see CONTRIBUTING.md"
