# One layer that runs once for each draft.
defaults: [dflash2, _self_]

kind: eagle3
block_size: ${if_new:${by_device:5,8}}  # the anchor and the drafts, of which training unrolls one round each
layers: 1
feature_layers: 3
options:  # of a new drafter. These are EAGLE-3.1, and both vLLM and SGLang serve them
  fc_norm: true  # norm each target layer's features
  norm_before_fc: false  # norm all the target's features as one
  norm_output: true  # the next draft starts from the normed state
  norm_before_residual: false  # the layer's residual is the normed state
  qk_norm: false  # Qwen3's layer in place of Llama's
