from specdec.targets.family import Family


class Qwen2(Family):
    qkv_bias = True
