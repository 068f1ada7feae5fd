"""`specdec serve`."""

from dataclasses import asdict, dataclass

from specdec.drafters.settings import DrafterSettings
from specdec.engine.settings import EngineSettings
from specdec.hardware import choose_device, choose_dtype
from specdec.keys import PathText
from specdec.server.app import run_server
from specdec.server.settings import ServerSettings
from specdec.targets.config import read_target_config
from specdec.targets.frontend import Frontend
from specdec.targets.settings import TargetSettings


@dataclass
class ServeSettings:
    out: PathText
    device: str
    target: TargetSettings
    drafter: DrafterSettings
    engine: EngineSettings
    server: ServerSettings


def main(settings: ServeSettings) -> None:
    choose_dtype(settings.target.dtype, choose_device(settings.device))
    frontend = Frontend(read_target_config(settings.target.path), settings.target.generation_config)
    frontend.require_tokenizer()
    keys = {name: value for name, value in asdict(settings).items() if name != "server"}
    if not run_server(frontend, keys, settings.server):
        raise SystemExit(1)
