"""What benchmarks may do to an engine, beyond its public interface."""

from collections.abc import Callable, Sequence

from specdec.engine.engine import Engine
from specdec.engine.launchers import Launcher
from specdec.engine.output import Output
from specdec.engine.runner import Step
from specdec.errors import require
from specdec.sampling.params import SamplingParams
from specdec.sampling.sampler import Mode
from specdec.targets.frontend import Prompt

Launch = Callable[..., Step]  # called as a Launcher is


class OpenEngine(Engine):
    @property
    def launcher(self) -> Launcher:
        return self._launch

    def generate_through(self, launch: Launch, prompts: Sequence[Prompt], params: list[SamplingParams]) -> list[Output]:
        """`launch` runs the steps, which must have a fixed draft."""
        usual, self._launch = self._launch, launch  # type: ignore[assignment]
        try:
            return self.generate(prompts, params)
        finally:
            self._launch = usual

    def warm_up_from(self, fewest_rows: int) -> None:
        """As `warm_up`, without the graphs of smaller batches."""
        drafts = self._automatic.drafts_for if self._automatic else lambda _: self._drafts
        with self._on_device():
            self._launch.prepare(Mode(), lambda bucket: drafts(bucket) if bucket >= fewest_rows else ())

    def prefill(self, outputs: Sequence[Output]) -> None:
        """Read the prompts of these new requests, so that none decodes until all can."""
        with self._on_device():
            while not all(output.token_ids for output in outputs):
                advanced = self._record(self._prefill()) or self._scheduler.prefilling
                fits = advanced and not self._scheduler.reservations.growing  # or it could be paused while it is timed
                require(fits, f"Batch {len(outputs)} does not fit in memory: lower it.")
