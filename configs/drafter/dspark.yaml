# DFlash's layers, and a bias on each draft from the token before it. See docs/dspark.md.
defaults: [dflash2, _self_]

kind: dspark
options:
  markov_rank: 256  # the width of a new Markov head; a DSpark at `path` keeps its own heads
  markov_head_type: vanilla  # vanilla, or gated or rnn, which vLLM lacks
  confidence_head: true  # also learn the chance that each draft is kept
  sample_from_anchor: null  # whether the anchor's own slot drafts too; null: as the drafter at `path`, else true
  draft_top_k: null  # draft from only this many of a slot's best logits before the bias, up to 64; null: from all
  loss_weight: 1.0  # the weight of train.loss
  cross_entropy_weight: 0.0  # the weight of a cross-entropy beside it
  confidence_weight: 1.0  # the weight of the confidence head's loss
