from specdec.targets.family import Family


class Qwen3(Family):
    qk_norm = True
