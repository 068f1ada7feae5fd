defaults:
  - program
  - _self_

out: runs/bench  # the folder that gets bench.json
seed: 0  # of the random weights and inputs
device: auto  # auto, cpu, cuda or cuda:N
suites: ${by_device:[kernels,memory],[decode,ladder,profile,kernels,memory,check]}  # what to measure; docs/bench.md lists all

standard:  # of decode, ladder, profile, check, exact, serving and first_token: the real engine, with random weights
  shape: qwen3.5-4b  # granite-docling, qwen3-8b, qwen3-30b-a3b, qwen3.5-35b-a3b, or a folder with a config.json and a drafter.json
  dtype: auto  # auto is bfloat16 on a GPU and float32 on a CPU
  batch_sizes: [1, 8]  # to time
  prompt_tokens: 2048  # in each request's prompt
  new_tokens: 1500  # in each request's output
  fewest_kept: 8  # a step keeps from this many tokens to the whole block
  temperature: 0.0  # 0 is greedy
  top_p: 1.0  # as sampling.top_p
  exact: null  # as engine.exact
  setup:  # of all but the ladder
    drafter: dflash2  # dflash2, dflash or none
    recurrent_cache: replay  # for hybrid targets: replay or snapshots
    backend: auto  # auto, cuda, triton or reference
    overlap: true  # launch a step before the last one is read
    format: fp8  # of both models' layers and their head; bf16, fp8 or nvfp4
    fuse_quantization: true  # false rounds a quantized layer's input in a pass of its own
    cache_format: bf16  # of the target's keys and values; bf16 or fp8
    drafter_cache_format: bf16  # and of the drafter's
  ladder:  # each rung changes the one before it, and the first changes `setup`
    plain BF16:
      {drafter: none, format: bf16, fuse_quantization: false, recurrent_cache: snapshots, backend: triton, overlap: false,
       cache_format: bf16, drafter_cache_format: bf16}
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
  max_batch: 32  # requests that decode at once
  shared_tokens: 0  # that all prompts begin with
  first_token_lengths: [64, 2048, 8192]  # of first_token's prompts

recurrent:  # the Gated DeltaNet layers to measure; these are Qwen3.5-4B's
  layers: 24  # how many
  key_heads: 16  # in a layer
  value_heads: 32  # in a layer
  key_dim: 128  # the size of a key head
  value_dim: 128  # the size of a value head
  window: 16  # tokens verified at once
  batch_sizes: [1, 8, 12]  # to time
  flushing: 0.5  # the share of the rows that fold their ring into their checkpoint, rounded up
  backends: [cuda, triton]  # of the ReplaySSM kernel

training:  # of suites=[training]: a step with online features and the full vocabulary, on random weights
  shape: ${standard.shape}  # the target's, as standard.shape
  tokens: 3072  # in a batch
  anchors: 512  # blocks in a batch
  steps: 20  # that are timed
  optimizer: adamw  # adamw or muon
  activation_checkpointing: false  # compute each layer again in backward, to save memory

server:  # of the suite server: streaming clients of `specdec serve`, against the engine alone
  target: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub id or a folder
  drafter: null  # a trained drafter; null: none
  data: null  # as data.path; null: the prompts that ship with specdec
  clients: 8  # that send requests at once
  requests: 64  # in all
  max_tokens: 1024  # the most new tokens of a request

drafts:  # of the suite drafts: plain decoding, the chain, trees and the automatic choice
  target: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub id or a folder
  drafter: null  # a trained one is needed
  data: null  # as data.path; null: the prompts that ship with specdec
  prompts: 32  # spread evenly over the data, and used in turn
  batch_sizes: [1, 8, 32, 128]  # to time
  tree_sizes: [8, 16, 32, 64]  # to time, in nodes with the anchor
  steps: 300  # that are timed, at least, of plain decoding and of the chain
  max_tokens: 1024  # the most new tokens of a request
  temperature: 0.0  # 0 is greedy
  full_head: true  # as drafter.full_head

quantized:  # for the suites gemms and fusions, which need a GPU
  rows: [16, 128]  # the numbers of tokens to time
  gemms: [bf16, fp8, nvfp4_weights, torch_fp8_unscaled]  # also fp8_weights, and nvfp4 with 4-bit activations
  launches: []  # to time beside the default, each [tokens, channels, depth, warps, stages, programs]

hydra:
  help:
    header: "specdec bench: time the engine and its kernels, on random inputs."
