"""Settings as a command line would give them."""

from functools import wraps
from unittest.mock import patch

from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from specdec import cli
from specdec.jobs.settings import Settings
from specdec.overrides.resolvers import register_resolvers
from specdec.overrides.schema import Schema


def settings_of(*overrides, command="run", schema=Settings):
    register_resolvers()
    with initialize_config_dir(str(cli.programs_root() / "configs"), version_base="1.3"):
        return OmegaConf.to_object(OmegaConf.merge(schema, compose(command, list(overrides))))


def settings_given(command, *arguments):
    """What each job of this command line would be started with. No job runs."""
    program, jobs = cli.find_program(command), []
    note = wraps(Schema(command).job)(lambda settings: jobs.append(settings))
    with patch(f"specdec.commands.{command}.main", note), patch("sys.argv"):
        cli.run_program(program, list(arguments))
    return jobs
