# The keys that the commands on a target share. ${by_device:a,b} is a on a CPU and b on a GPU.
defaults:
  - program
  - _self_

out: runs/${run_name:${target.path},${data.path}}  # the folder to write to; by default named after the target and the data
overwrite: false  # replace what other settings left in `out`
seed: 0  # of training, and of sampling unless sampling.seed is given
device: auto  # auto, cpu, cuda or cuda:N
hints: true  # also draft from a PDF page's text layer; evaluate measures that apart

sampling:  # null: greedy and unpenalized, or with target.generation_config=apply what the checkpoint says
  max_tokens: null  # most new tokens; null: 4096 for pages, 512 for prompt=, else 80 on a CPU, 256 on a GPU
  temperature: null  # 0 is greedy
  top_p: null  # sample from the likeliest tokens that hold this much probability
  top_k: null  # sample from this many of the likeliest tokens; 0: all
  min_p: null  # drop tokens that have less than this share of the best one's probability
  repetition_penalty: null  # above 1, discourages the tokens of the prompt and the output
  frequency_penalty: 0.0  # taken from a token's logit for each time that it is in the output
  presence_penalty: 0.0  # taken from it once, if it is in the output
  seed: ${seed}  # fixes the random draws
  stop: null  # strings that end the output
  stop_token_ids: []  # tokens that end the output
  ignore_eos: false  # go on past the target's end tokens
  skip_special_tokens: true  # false prints special tokens too, all but the end tokens

regenerate:
  max_batch: ${by_device:128,256}  # training prompts that the target answers at once
  drafter: null  # a trained drafter to decode with; null: plain decoding
  draft_after: null  # or train one on this many responses, and decode the rest with it
  drafter_steps: 1000  # of that training

train:
  responses: regenerate  # to train on: the target's own, those given in the data, or as served in a record's rows
  keep_loops: false  # also train on responses that loop, as far as they were decoded
  steps: ${by_device:500,600}  # optimizer steps
  seconds: null  # train for this long in place of `steps`; compiling, validation and checkpoints do not count
  tokens: ${by_device:512,8192}  # of packed sequences per batch; raised to the longest sequence
  anchors: ${by_device:64,512}  # blocks per batch
  even_anchors: false  # space a batch's anchors evenly, and not at random
  accumulation: 1  # batches per step, on each rank
  optimizer: ${by_device:adamw,muon}  # adamw or muon, whose matrix products would take most of a CPU's step
  learning_rate: 2e-3  # at its peak
  weight_decay: 0.1  # the optimizer's
  warmup: 0.04  # the share of the steps over which the rate rises
  cooldown: 0.8  # the share of the steps over which the rate falls to zero
  clip: 1.0  # the largest gradient norm
  loss: auto  # cross_entropy, kl, total_variation, lk_hybrid or file.py:function; auto: kl for text on a GPU
  slot_weights: auto  # decay or dpace; auto is dpace for text on a GPU, and otherwise decay
  decay_gamma: null  # slot k weighs exp(-(k - 1) / gamma); null: 4, 5 and 7 for blocks of 8, 10 and 16
  selector_weight: 1.0  # the weight of the selector's loss
  feature_loss: 0.0  # the weight of predicting the target's features, at every second layer of the drafter
  codebooks: derived  # the selector's tables: derived (linear maps of the embeddings) or free
  vocabulary: auto  # the softmax's: seen (in responses), sampled (and some others each step) or full; auto is sampled
  sample_after: ${by_device:0.5,0}  # the share of the steps for which vocabulary=sampled keeps to the seen tokens
  feature_dropout: 0.0  # dropout on the target's features, against learning the data by heart
  features: memory  # where the target's features are kept: memory, disk, or online (computed for each batch)
  features_dir: null  # where features=disk caches them; null: features/ in `out`
  fp8_features: false  # keep the features in FP8, in half the space
  activation_checkpointing: false  # compute each layer again in backward, to save memory
  dtype: fastest  # of regeneration and training; fastest, bfloat16 or float32. The master weights are float32
  compile: ${by_device:false,true}  # use FlexAttention, fused layers and a CUDA graph
  log_every: 20  # steps between rows of metrics.jsonl
  checkpoint_seconds: ${by_device:30,300}  # between checkpoints; SIGTERM and Ctrl-C write one too
  validate_every: null  # steps between measurements of real acceptance; null: none
  validation_prompts: 16  # training prompts that are set aside for validate_every

evaluate:
  prompts: ${data.held_out}  # how many held-out prompts to decode; null: all
  batch_sizes: ${by_device:[1],[1,8]}  # to time; `speedup` is that of the first
  timed_prompts: ${by_device:8,32}  # how many are timed at batch 1; larger batches take four for each slot
  transformers: false  # also time transformers' generate
  original: null  # the target before quantization, to compare text and acceptance with
  held_out_from: null  # a run or drafter whose training prompts are left out too, so that a baseline gets its prompts
  simulated_scans: false  # make each page look scanned first

wandb:
  project: specdec  # the Weights & Biases project
  name: null  # the run's name; null: the name of `out`
  group: null  # the run's group; null: with -m, the name of the sweep's `out`
  mode: auto  # auto is online if you are logged in, and otherwise offline; or online, offline, disabled
