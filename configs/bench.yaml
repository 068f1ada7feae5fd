defaults:
  - program
  - _self_

out: runs/bench
seed: 0
device: auto  # auto, cpu, cuda or cuda:N
suites: ${by_device:[kernels,memory],[decode,ladder,profile,kernels,memory,check]}

standard:  # of decode, ladder, profile, check, serving and first_token: the real engine, with random weights
  shape: qwen3.5-4b  # qwen3-8b, qwen3-30b-a3b, qwen3.5-35b-a3b, or a folder with a config.json and a drafter.json
  dtype: auto
  batch_sizes: [1, 8]
  prompt_tokens: 2048
  new_tokens: 1500
  fewest_kept: 8  # a step keeps from this many tokens to the whole block
  temperature: 0.0
  top_p: 1.0
  exact: null  # as engine.exact
  setup:  # of all but the ladder
    drafter: dflash2
    recurrent_cache: replay
    backend: auto
    overlap: true
    format: fp8  # of both models' layers and their head; bf16, fp8 or nvfp4
    fuse_quantization: true
  ladder:  # each rung changes the one before it, and the first changes `setup`
    plain BF16:
      {drafter: none, format: bf16, fuse_quantization: false, recurrent_cache: snapshots, backend: triton, overlap: false}
    FP8: {format: fp8}
    DFlash: {drafter: dflash}
    DFlash2: {drafter: dflash2}
    ReplaySSM: {recurrent_cache: replay}
    CUDA kernel: {backend: cuda}
    fused quantization: {fuse_quantization: true}
    overlapped host work: {overlap: true}

serving:  # of the suites serving and first_token, which take the models and the lengths from `standard`
  rates: [4, 8, 16]  # requests a second
  requests: 100  # at each rate
  max_batch: 32
  shared_tokens: 0  # that all prompts begin with
  first_token_lengths: [64, 2048, 8192]  # of first_token's prompts

recurrent:  # the Gated DeltaNet layers to measure; these are Qwen3.5-4B's
  layers: 24
  key_heads: 16
  value_heads: 32
  key_dim: 128
  value_dim: 128
  window: 16  # tokens verified at once
  batch_sizes: [1, 8, 12]
  flushing: 0.5  # the share of the rows that fold their ring into their checkpoint, rounded up
  backends: [cuda, triton]  # of the ReplaySSM kernel

training:  # of suites=[training]: a step with online features and the full vocabulary, on random weights
  shape: ${standard.shape}
  tokens: 3072
  anchors: 512
  steps: 20  # that are timed
  optimizer: adamw
  activation_checkpointing: false

server:  # of the suite server: streaming clients of `specdec serve`, against the engine alone
  target: HuggingFaceTB/SmolLM2-135M-Instruct
  drafter: null
  data: null  # as data.path; null: the prompts that ship with specdec
  clients: 8
  requests: 64
  max_tokens: 1024

drafts:  # of the suite drafts: plain decoding, the chain, trees and the automatic choice
  target: HuggingFaceTB/SmolLM2-135M-Instruct
  drafter: null  # a trained one is needed
  data: null  # as data.path; null: the prompts that ship with specdec
  prompts: 32  # spread evenly over the data, and used in turn
  batch_sizes: [1, 8, 32, 128]
  tree_sizes: [8, 16, 32, 64]
  steps: 300  # that are timed, at least, of plain decoding and of the chain
  max_tokens: 1024
  temperature: 0.0
  full_head: true  # as drafter.full_head

quantized:  # for the suites gemms and fusions, which need a GPU
  rows: [16, 128]
  gemms: [bf16, fp8, nvfp4_weights, torch_fp8_unscaled]  # also fp8_weights, and nvfp4 with 4-bit activations
  launches: []  # to time beside the default, each [tokens, channels, depth, warps, stages, programs]

hydra:
  help:
    header: "specdec bench: time the engine and its kernels, on random inputs."
