"""The lines that serve an export in vLLM and SGLang, or why there is none.

All that is said here of them was read in the source of vLLM 0.26.0 and 0.35.0, and of SGLang 1.0.1.
"""

import json
import shlex
from copy import deepcopy
from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM

from specdec.drafters.dflash.config import DFlashConfig
from specdec.targets.config import TargetConfig

# The model types whose class in that engine hands hidden states to a DFlash drafter.
IN_BOTH = {"llama", "mistral", "ministral3", "phi3", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_text", "gpt_oss"}
IN_BOTH |= {"deepseek_v2", "deepseek_v3", "laguna", "mellum"}
IN_VLLM, IN_SGLANG = IN_BOTH | {"qwen2"}, IN_BOTH | {"glm4_moe_lite"}


@dataclass
class Launch:
    line: list[str] | None
    note: str | None = None  # why there is no line, or what it needs


def launch_lines(
    config: DFlashConfig, target: TargetConfig, layout: str, target_name: str, drafter_name: str
) -> tuple[list[str], list[str]]:
    """The notes to read first, and the lines."""
    if target.adapter is not None:
        return ["No line for vLLM or SGLang: the target has an adapter. Merge it with peft, and export for that."], []
    launches = [engine(config, target, layout, target_name, drafter_name) for engine in (vllm, sglang)]
    return [one.note for one in launches if one.note], [shlex.join(one.line) for one in launches if one.line]


def vllm(config: DFlashConfig, target: TargetConfig, layout: str, target_name: str, drafter_name: str) -> Launch:
    kind = target.source.model_type
    if layout == "speculators" and config.common_causality is None:
        return Launch(None, "No line for vLLM: in this layout it gives all layers one mask. Use export.layout=dflash.")
    if config.input_embedding_scale not in (None, 1) and not config.is_dflash2:
        return Launch(None, "No line for vLLM: it ignores a DFlash drafter's input_embedding_scale.")
    if kind not in IN_VLLM and (obstacle := obstacle_to_transformers_backend(target)):
        return Launch(None, f"No line for vLLM: it is not known to draft for {kind}, {obstacle}.")

    backend = [] if kind in IN_VLLM else ["--model-impl", "transformers"]
    if layout == "speculators":  # its config names the target and the number of drafts
        line = ["vllm", "serve", drafter_name, *backend]
    else:
        drafts = {"method": "dflash", "model": drafter_name, "num_speculative_tokens": config.block_size - 1}
        line = ["vllm", "serve", target_name, *backend, "--speculative-config", json.dumps(drafts)]
    if config.is_dflash2:
        return Launch(line, "vLLM's line is for 0.35: 0.26 has no DFlash2, so for that one train drafter=dflash.")
    if backend or kind == "qwen3_5_text":
        return Launch(line, f"vLLM's line is for 0.35: 0.26 is not known to draft for {kind}.")
    return Launch(line)


def obstacle_to_transformers_backend(target: TargetConfig) -> str | None:
    """With `--model-impl transformers`, vLLM runs transformers' layers and lends the drafter their `embed_tokens`."""
    text = deepcopy(target.source.get_text_config())
    text.pad_token_id = None  # some published ones are outside the vocabulary
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(text)
    embeddings = getattr(model.base_model, "embed_tokens", None)
    if not model.is_backend_compatible():
        return "which cannot run with its transformers back end"
    if embeddings is None:
        return "whose embeddings its transformers back end does not find"
    if hasattr(embeddings, "embed_scale"):
        return "whose embeddings its transformers back end would scale for the drafter too"
    return None


def sglang(config: DFlashConfig, target: TargetConfig, layout: str, target_name: str, drafter_name: str) -> Launch:
    kind = target.source.model_type
    if kind not in IN_SGLANG:
        return Launch(None, f"No line for SGLang: it is not known to give a drafter the hidden states of {kind}.")
    if layout == "speculators":
        return Launch(None, "No line for SGLang: it does not read this layout. Use export.layout=dflash.")
    if config.input_embedding_scale not in (None, 1):
        return Launch(None, "No line for SGLang: it ignores the drafter's input_embedding_scale.")
    if target.layers - 1 in config.target_layer_ids:
        return Launch(None, "No line for SGLang: it does not give a drafter the target's last layer.")
    line = ["python", "-m", "sglang.launch_server", "--model-path", target_name, "--speculative-algorithm", "DFLASH"]
    # vLLM counts the drafts, and SGLang the anchor too.
    line += ["--speculative-draft-model-path", drafter_name, "--speculative-num-draft-tokens", str(config.block_size)]
    return Launch(line)
