"""The server's keys. The defaults and their meanings are in configs/serve.yaml."""

from dataclasses import dataclass

from specdec.errors import require, require_positive
from specdec.keys import PathText


@dataclass
class ServerSettings:
    host: str
    port: int
    api_key: str | None
    model_name: str
    max_body_bytes: int
    max_images: int
    max_pixels: int
    max_image_requests: int
    max_queue: int
    upload_seconds: float
    shutdown_seconds: int
    record: PathText | None = None

    def __post_init__(self) -> None:
        require(self.host, "server.host is empty: give 127.0.0.1, or 0.0.0.0 to serve other machines.")
        require(0 <= self.port < 2**16, f"server.port is {self.port}: give 1 to 65535, or 0 for any free port.")
        require(self.api_key is None or self.api_key.strip(), "server.api_key is empty: give a key, or null for none.")
        require_positive("server", self, "max_body_bytes", "max_pixels", "max_image_requests")
        require_positive("server", self, "upload_seconds", "shutdown_seconds")
        for name in ("max_images", "max_queue"):
            require(getattr(self, name) >= 0, f"server.{name} is {getattr(self, name)}: give 0 or more.")
