"""Exact outputs are compared with no tolerance, so a measurement must end in the mode that it began in."""

import logging
from dataclasses import replace

from specdec.engine.settings import EngineSettings
from specdec.storage.journal import Stages
from specdec.targets.target import Target

log = logging.getLogger(__name__)

MARK = "exact"  # a stage of journals that are exact with the key unset


def exact_as_begun(engine: EngineSettings, target: Target, *journals: Stages) -> EngineSettings:
    """If the key is unset, stored work decides. It may come from a version in which that meant something else."""
    if engine.exact is not None:
        return engine
    begun = [journal for journal in journals if journal]
    exact = all(MARK in journal for journal in begun) if begun else engine.is_exact(target)
    for journal in journals if exact else ():
        journal.recall(MARK, lambda: True)
    if exact == engine.is_exact(target):
        return engine
    log.info("Going on with engine.exact=%s, as in %s", str(exact).lower(), begun[0].path)
    return replace(engine, exact=exact)
