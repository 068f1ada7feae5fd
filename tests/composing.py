"""Settings as a command line would give them."""

from contextlib import suppress
from unittest.mock import patch

from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from specdec import cli
from specdec.jobs.settings import Settings
from specdec.overrides import conversion
from specdec.overrides.resolvers import register_resolvers


def settings_of(*overrides, command="run", schema=Settings):
    register_resolvers()
    with initialize_config_dir(str(cli.programs_root() / "configs"), version_base="1.3"):
        return OmegaConf.to_object(OmegaConf.merge(schema, compose(command, list(overrides))))


def settings_given(command, *arguments):
    """What each job of this command line would be started with. No job runs."""
    jobs, start_job = [], conversion.start_job

    def started(*given):
        jobs.append(start_job(*given))
        raise NotRun

    with patch.object(conversion, "start_job", started), patch("sys.argv"), suppress(NotRun):
        cli.run_program(cli.find_program(command), list(arguments), cli.FOLDER_KEYS.get(command))
    return jobs


class NotRun(Exception):
    pass
