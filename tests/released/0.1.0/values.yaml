drafters:
  dflash/drafter:
  - refused_ids: [33, 33, 33, 33, 33, 33, 33, 33, 33, 33, 33]
    token_ids: [179, 179, 226, 2, 61, 247, 179, 2, 61, 169, 129, 129]
  - refused_ids: [33, 33, 33, 33, 33, 33, 33, 33, 33, 33, 33]
    token_ids: [111, 186, 175, 247, 1, 37, 196, 26, 37, 13, 56, 136]
  dflash/export/speculators:
  - refused_ids: [104, 104, 104, 104, 104, 104, 104, 104, 104, 104, 104]
    token_ids: [179, 179, 226, 2, 61, 247, 179, 2, 61, 169, 129, 129]
  - refused_ids: [104, 104, 104, 104, 104, 104, 104, 104, 104, 104, 104]
    token_ids: [111, 186, 175, 247, 1, 37, 196, 26, 37, 13, 56, 136]
  dflash2:
  - refused_ids: [33, 33, 33, 33, 33, 33, 33, 33, 33, 33, 33]
    token_ids: [179, 179, 226, 2, 61, 247, 179, 2, 61, 169, 129, 129]
  - refused_ids: [33, 33, 33, 33, 33, 33, 33, 33, 33, 33, 33]
    token_ids: [111, 186, 175, 247, 1, 37, 196, 26, 37, 13, 56, 136]
  dflash2/export/dflash:
  - refused_ids: [104, 104, 104, 104, 104, 104, 104, 104, 104, 104, 104]
    token_ids: [179, 179, 226, 2, 61, 247, 179, 2, 61, 169, 129, 129]
  - refused_ids: [104, 104, 104, 104, 104, 104, 104, 104, 104, 104, 104]
    token_ids: [111, 186, 175, 247, 1, 37, 196, 26, 37, 13, 56, 136]
keys:
  caching: [target.path=target, data.path=prompts.jsonl, device=cpu, sampling.max_tokens=8, data.held_out=2, evaluate.timed_prompts=1,
    wandb.mode=disabled, drafter.layers=1, drafter.block_size=4, drafter.feature_layers=2, drafter.selector_rank=4, train.dtype=float32,
    train.steps=8, train.tokens=96, train.anchors=8, train.log_every=1, data.max_train=2, train.features=disk, train.features_dir=features,
    train.loss=cross_entropy, train.slot_weights=decay, train.vocabulary=seen]
  common: [target.path=target, data.path=prompts.jsonl, device=cpu, sampling.max_tokens=8, data.held_out=2, evaluate.timed_prompts=1,
    wandb.mode=disabled]
  dflash: [target.path=target, data.path=prompts.jsonl, device=cpu, sampling.max_tokens=8, data.held_out=2, evaluate.timed_prompts=1,
    wandb.mode=disabled, drafter.layers=1, drafter.block_size=4, drafter.feature_layers=2, drafter.selector_rank=4, train.dtype=float32,
    train.steps=8, train.tokens=96, train.anchors=8, train.log_every=1, drafter=dflash, train.optimizer=muon]
  dflash2: [target.path=target, data.path=prompts.jsonl, device=cpu, sampling.max_tokens=8, data.held_out=2, evaluate.timed_prompts=1,
    wandb.mode=disabled, drafter.layers=1, drafter.block_size=4, drafter.feature_layers=2, drafter.selector_rank=4, train.dtype=float32,
    train.steps=8, train.tokens=96, train.anchors=8, train.log_every=1]
  sweep: [-m, target.path=target, data.path=prompts.jsonl, device=cpu, sampling.max_tokens=8, data.held_out=2, evaluate.timed_prompts=1,
    wandb.mode=disabled, drafter=ngram, 'drafter.options.longest=2,3', train.features_dir=cache, wandb.name=a-1]
probe:
- [5, 9, 200, 31]
- [77, 77, 77, 77, 77, 77]
quantized:
- refused_ids: [null, null, null, null, null, null, null, null, null, null, null]
  token_ids: [186, 179, 186, 179, 190, 262, 262, 263, 179, 11, 61, 169]
- refused_ids: [null, null, null, null, null, null, null, null, null, null, null]
  token_ids: [111, 186, 175, 247, 1, 37, 196, 26, 37, 13, 56, 136]
samples:
  inputs/lines.txt:
  - [3a4a833c463fc85e, 35eef251e2d9187a]
  - [887074ea138524ab, 82789d0f6e5bdfef]
  inputs/pages.pdf:
  - [53fa219c1c7c3cbf, 7f2e64cf48e3ec2c]
  - [4aec155716060248, 7f2e64cf48e3ec2c]
  inputs/picture.png:
  - [5a6fcc49bc877498, 9fa0f2ae2b655c87]
  inputs/table.csv:
  - [7ba1f939c9e379c5, 9818d23e42edb04f]
  - [705fc9252e93479c, 83401b6a84cb5bbc]
  inputs/tokens.jsonl:
  - [a36b1f2c3f84522d, a36b1f2c3f84522d]
  prompts.jsonl:
  - [3a4a833c463fc85e, 35eef251e2d9187a]
  - [e74fcf8c7ecdf511, 26e45570c9194b59]
  - [6acd5f190ef74ff1, 6beb93d2a025e102]
  - [5b7a87067c4361d3, 83401b6a84cb5bbc]
  - [aa103ed795079fe1, 35b9cbe90fb5c210]
  - [008a0a5a49df540c, 0d6377b092990180]
  - [097a3c45ffde0bcb, cf62b19f537bbfac]
  - [75454393faf20087, 8442936d02a00059]
  - [ba705055d59f29ef, 9c4e476eaa6bbaea]
  - [92a17b14bc936d1c, 985d4d74fa7176b9]
stop: 3
sweep_folders: ['data.held_out=2,data.path=_prompts.jsonl_,device=cpu,drafter.options.longest=2,drafter=ngram,evaluat-2adcbc',
  'data.held_out=2,data.path=_prompts.jsonl_,device=cpu,drafter.options.longest=3,drafter=ngram,evaluat-01a794']
