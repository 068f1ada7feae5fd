from specdec.targets.family import Family


class Llama(Family):
    """The defaults are all Llama's."""
