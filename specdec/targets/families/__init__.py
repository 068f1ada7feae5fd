"""The families that our decoder runs, by transformers' `model_type`. Any other runs as a generic target."""

from pathlib import Path

from transformers import PreTrainedConfig

from specdec.errors import require
from specdec.targets.families import (
    generic,
    idefics3,
    llama,
    qwen2,
    qwen2_5_vl,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_vl,
)
from specdec.targets.family import Family, ImageFamily

FAMILIES: dict[str, Family | ImageFamily] = {
    "llama": llama.Llama(),
    "qwen2": qwen2.Qwen2(),
    "qwen3": qwen3.Qwen3(),
    "qwen3_moe": qwen3_moe.Qwen3Moe(),
    "qwen3_5_text": qwen3_5.Qwen35Text(),
    "qwen3_5": qwen3_5.Qwen35(),
    "qwen3_5_moe_text": qwen3_5_moe.Qwen35MoeText(),
    "qwen3_5_moe": qwen3_5.Qwen35(),
    "qwen2_5_vl_text": qwen2_5_vl.Qwen25VLText(),
    "qwen2_5_vl": qwen2_5_vl.Qwen25VL(),
    "qwen3_vl_text": qwen3_vl.Qwen3VLText(),
    "qwen3_vl": qwen3_vl.Qwen3VL(),
    "idefics3": idefics3.Idefics3(),
    "smolvlm": idefics3.Idefics3(),
}


def why_generic(source: PreTrainedConfig) -> str | None:
    """None for what our decoder serves. That includes the image families, which nothing else can serve."""
    if (family := FAMILIES.get(source.model_type)) is None:
        return f"specdec has no decoder of its own for {source.model_type!r}"
    return family.why_generic(source) if isinstance(family, Family) else None


def families_of(name: str | Path, source: PreTrainedConfig) -> tuple[Family, ImageFamily | None]:
    """The language model's, and that of the vision tower if there is one."""
    if why_generic(source):
        generic.refuse_by_name(name, source)
        return generic.Generic(), None
    text, whole = source.get_text_config(), FAMILIES[source.model_type]
    known = {kind: family for kind, family in FAMILIES.items() if isinstance(family, Family)}
    kind = text.model_type
    require(kind in known, f"{name} is a {kind!r} model, which is not supported: use {', '.join(known)}.")
    require(text.hidden_act == "silu", f"{name} uses the activation {text.hidden_act!r}: only silu is supported.")
    return known[kind], whole if isinstance(whole, ImageFamily) else None
