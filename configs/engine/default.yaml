max_batch: 32
max_len: null  # prompt and output together; null: what the workload needs
cache_tokens: null  # null: max_batch * max_len, or what fits in memory
page_size: 64
prefill_tokens: ${by_device:1024,8192}  # prompt tokens per step
graphs: null  # CUDA graphs; null: on a GPU
overlap: null  # launch a step before the last one is read; null: on a GPU
recurrent_cache: replay  # for hybrid targets: replay (ReplaySSM), or snapshots (a state per draft token)
drafter_format: bf16  # of the drafter's layers: bf16 (as they are), fp8 or nvfp4; it cannot change the output
drafter_head_format: bf16  # and of the drafter's copy of the head
draft: chain  # what a step verifies: chain, tree, or auto for whichever is fastest, no draft included
tree_nodes: null  # with the anchor; under auto, the most; null: 64, or 32 on a hybrid target
hint_tokens: null  # the most that a step takes from a hint, or 0 for none; null: all that fit, or 15 without a drafter
prefix_cache: true  # skip the start of a prompt that an earlier one had; evaluation never does
saved_states: 16  # the most recurrent states that the prefix cache keeps of a hybrid target
exact: null  # true: the same output to the bit with any drafter and batch, on a GPU; null: off
