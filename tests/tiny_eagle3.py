"""Tiny EAGLE-3 drafters. Only what imports `speculators` needs that package, which a GPU's machine may lack."""

import json

import torch
from safetensors.torch import load_file, save_file
from tiny import SIZES, randomized
from transformers import AutoConfig, AutoModelForCausalLM

from specdec.drafters.eagle3.checkpoint import Eagle3Checkpoint
from specdec.drafters.eagle3.layouts import from_json
from specdec.layers.fusion import split_projections


def random_eagle3(folder, target, vocabulary=None, layer=(), **settings):
    """As `save_eagle3`, but written by us, in the flat layout and with the target's embeddings and head."""
    raw = SIZES | {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "speculative_tokens": 3}
    raw |= {"vocab_size": AutoConfig.from_pretrained(target).vocab_size, "eagle_aux_hidden_state_layer_ids": [2, 1]}
    checkpoint = Eagle3Checkpoint(from_json(raw | dict(layer) | settings, folder), {}, vocabulary)
    model = randomized(checkpoint.own_model, seed=1)
    checkpoint.tensors = split_projections(model.state_dict(), checkpoint.config.shape)
    checkpoint.save(folder)
    return folder


def save_eagle3(folder, target, family="llama", vocabulary=None, own=(), layer=(), drafts=3, **settings):
    """`own` names what is not the target's, of embed_tokens and lm_head. `layer` has settings of the layers."""
    from speculators import SpeculatorsConfig, VerifierConfig
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    theirs = AutoModelForCausalLM.from_pretrained(target)
    size = theirs.config.vocab_size
    ids = torch.tensor(vocabulary or range(size))
    sizes = SIZES | {"num_hidden_layers": 1, "vocab_size": size, "max_position_embeddings": 512}
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=AutoConfig.for_model(family, **sizes | dict(layer)),
        draft_vocab_size=len(ids),
        speculators_config=SpeculatorsConfig(
            algorithm="eagle3",
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=drafts)],
            default_proposal_method="greedy",
            verifier=VerifierConfig.from_pretrained(str(target)),
        ),
        **{"eagle_aux_hidden_state_layer_ids": [2, 1]} | settings,
    )
    model = randomized(lambda: Eagle3DraftModel(config), seed=1)
    if vocabulary:
        model.load_vocab_mappings(torch.isin(torch.arange(size), ids), ids - torch.arange(len(ids)))
    copies = {"embed_tokens.weight": theirs.get_input_embeddings().weight, "lm_head.weight": theirs.lm_head.weight[ids]}
    model.load_state_dict({key: x for key, x in copies.items() if key.partition(".")[0] not in own}, strict=False)
    model.save_pretrained(folder)
    return folder


def flatten(folder, **changes):
    """As SpecForge writes it: a Llama's config, a `midlayer` and no embeddings. A change of None removes a key."""
    raw = json.loads((folder / "config.json").read_text())
    flat = raw["transformer_layer_config"] | {"architectures": ["LlamaForCausalLMEagle3"]}
    flat |= {"draft_vocab_size": raw["draft_vocab_size"]} | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in flat.items() if value is not None}))
    tensors = {key.replace("layers.0.", "midlayer."): x for key, x in load_file(folder / "model.safetensors").items()}
    save_file({key: x.clone() for key, x in tensors.items() if "embed_tokens" not in key}, folder / "model.safetensors")
    return folder


class Oracle:
    """A folder as `speculators` loads and unrolls it, on transformers' features."""

    def __init__(self, folder, target):
        from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

        config = Eagle3SpeculatorConfig.from_pretrained(folder)
        config.transformer_layer_config._attn_implementation = "eager"
        self.model = Eagle3DraftModel.from_pretrained(folder, config=config).eval()
        self.target, self.logits = AutoModelForCausalLM.from_pretrained(target), []
        self.model.lm_head.register_forward_hook(lambda module, args, logits: self.logits.append(logits[0]))
        self.model.verifier_norm = torch.nn.Identity()  # transformers' last states are normed already
        offsets = self.model.d2t
        self.ids = torch.arange(config.draft_vocab_size) + (0 if offsets is None else offsets)

    @torch.no_grad()
    def unroll(self, tokens, rounds, prompt_length=None):
        """Logits [rounds, L - 1, draft vocabulary], where row i has tokens[i + 1] as its anchor, and the metrics."""
        from speculators.losses import resolve_loss_config

        tokens = torch.tensor([tokens])
        states, self.logits = self.target(tokens, output_hidden_states=True).hidden_states, []
        features = torch.cat([states[i] for i in self.model.config.eagle_aux_hidden_state_layer_ids], dim=-1)
        losses = {}
        if prompt_length is not None:  # the last token has no label in our batches
            row = torch.arange(1, tokens.shape[1])[None]
            losses = {
                "loss_mask": (row >= prompt_length) & (row < row.max()),
                "verifier_last_hidden_states": states[-1][:, 1:],
            }
            losses["loss_config"] = resolve_loss_config("kl_div", "eager")
        result = self.model(features[:, :-1], tokens[:, 1:], tokens[:, 1:] * 0, ttt_steps=rounds, **losses)
        return torch.stack(self.logits), result[2] if losses else None

    def along(self, sequence, path):
        """Logits [1 + len(path), draft vocabulary] after the anchor that ends `sequence`, and after each guess."""
        return self.unroll(sequence + path, 1 + len(path))[0][:, len(sequence) - 2]
