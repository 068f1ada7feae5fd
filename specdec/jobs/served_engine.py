"""The program of the server's second process: builds the engine that the keys name, and steps it."""

import sys
from dataclasses import replace
from typing import Any

from specdec.drafters.settings import DrafterSettings
from specdec.drafters.sources import new_drafter
from specdec.engine.engine import Engine
from specdec.engine.settings import EngineSettings
from specdec.server.worker import run_worker
from specdec.targets.config import read_target_config
from specdec.targets.frontend import Frontend
from specdec.targets.settings import TargetSettings
from specdec.targets.target import load_target

MAX_LEN_WITH_IMAGES = 8192  # a page takes about 1,000 tokens, and a dense one's markup over 3,000 more


def load_engine(keys: dict[str, Any]) -> Engine:
    own = TargetSettings(**keys["target"])
    # What is ignored has been named by the first process.
    frontend = Frontend(read_target_config(own.path), "apply" if own.generation_config == "apply" else None)
    drafter = new_drafter(DrafterSettings(**keys["drafter"]), frontend)
    settings = EngineSettings(**keys["engine"])
    settings.check_drafter(drafter)
    if settings.max_len is None and frontend.config.reads_images:
        settings = replace(settings, max_len=min(MAX_LEN_WITH_IMAGES, frontend.config.max_positions))
    target = load_target(frontend, keys["device"], own.dtype, own.backend, own.execution())
    return Engine(target, drafter, settings.taking_hints(frontend.config, drafter))


if __name__ == "__main__":
    run_worker(int(sys.argv[1]), load_engine)
