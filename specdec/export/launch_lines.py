"""The lines that serve an export in vLLM and SGLang, or why there is none.

All that is said here of them was read in the source of vLLM 0.26.0 and 0.35.0, and of SGLang 1.0.1.
"""

import json
import shlex
from copy import deepcopy
from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM

from specdec.drafters.exportable import Export
from specdec.drafters.speculators import is_speculators
from specdec.targets.config import TargetConfig

# The model types whose class in that engine hands hidden states to a drafter.
IN_BOTH = {"llama", "mistral", "ministral3", "phi3", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_text", "gpt_oss"}
IN_BOTH |= {"deepseek_v2", "deepseek_v3", "laguna", "mellum", "qwen3_5_moe"}
IN_VLLM, IN_SGLANG = IN_BOTH | {"qwen2", "qwen2_5_vl", "qwen3_vl"}, IN_BOTH | {"glm4_moe_lite"}


@dataclass
class Launch:
    line: list[str] | None
    note: str | None = None  # why there is no line, or what it needs


def launch_lines(
    export: Export, drafts: int, target: TargetConfig, target_name: str, drafter_name: str
) -> tuple[list[str], list[str]]:
    """The notes to read first, and the lines."""
    if target.adapter is not None:
        return ["No line for vLLM or SGLang: the target has an adapter. Merge it with peft, and export for that."], []
    launches = [engine(export, drafts, target, target_name, drafter_name) for engine in (vllm, sglang)]
    return [one.note for one in launches if one.note], [shlex.join(one.line) for one in launches if one.line]


def vllm(export: Export, drafts: int, target: TargetConfig, target_name: str, drafter_name: str) -> Launch:
    kind = target.source.model_type
    if export.no_vllm:
        return Launch(None, f"No line for vLLM: {export.no_vllm}")
    if kind not in IN_VLLM and (obstacle := obstacle_to_transformers_backend(target)):
        return Launch(None, f"No line for vLLM: it is not known to draft for {kind}, {obstacle}.")

    backend = [] if kind in IN_VLLM else ["--model-impl", "transformers"]
    if is_speculators(export.config):  # it names the target and the number of drafts
        line = ["vllm", "serve", drafter_name, *backend]
    else:
        speculative = {"method": export.method, "model": drafter_name, "num_speculative_tokens": drafts}
        line = ["vllm", "serve", target_name, *backend, "--speculative-config", json.dumps(speculative)]
    if not export.vllm_note and (backend or kind == "qwen3_5_text"):
        return Launch(line, f"vLLM's line is for 0.35: 0.26 is not known to draft for {kind}.")
    return Launch(line, export.vllm_note)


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


def sglang(export: Export, drafts: int, target: TargetConfig, target_name: str, drafter_name: str) -> Launch:
    kind = target.source.model_type
    if kind not in IN_SGLANG:
        return Launch(None, f"No line for SGLang: it is not known to give a drafter the hidden states of {kind}.")
    if export.no_sglang:
        return Launch(None, f"No line for SGLang: {export.no_sglang}")
    if target.layers - 1 in export.feature_layers:
        return Launch(None, "No line for SGLang: it does not give a drafter the target's last layer.")
    line = ["python", "-m", "sglang.launch_server", "--model-path", target_name]
    line += ["--speculative-algorithm", export.method.upper(), "--speculative-draft-model-path", drafter_name]
    # vLLM counts the drafts, and SGLang the anchor too.
    return Launch([*line, *export.sglang_flags, "--speculative-num-draft-tokens", str(drafts + 1)])
