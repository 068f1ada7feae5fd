max_batch: 32  # requests that decode at once
max_len: null  # the most tokens of a prompt and its output together; null: what the workload needs
cache_tokens: null  # the size of the KV cache; null: max_batch * max_len, or what fits in memory
page_size: 64  # tokens in a page of the KV cache
prefill_tokens: ${by_device:1024,8192}  # prompt tokens per step
graphs: null  # replay each step as a CUDA graph; null: on a GPU
overlap: null  # launch a step before the last one is read; null: on a GPU
recurrent_cache: replay  # for hybrid targets: replay (ReplaySSM), or snapshots (a state per draft token)
drafter_format: bf16  # of the drafter's layers: bf16 (as they are), fp8 or nvfp4; it cannot change the output
drafter_head_format: bf16  # the same for the drafter's copy of the head
cache_format: bf16  # of the target's keys and values: bf16 (as they are), or fp8, which changes its output
drafter_cache_format: bf16  # the same for the drafter's; it cannot change the output
draft: chain  # what a step verifies: chain, tree, or auto for whichever is fastest, no draft included
tree_nodes: null  # a tree's size, with the anchor; under auto, the largest; null: 64, or 32 on a hybrid target
hint_tokens: null  # a step's most guesses from a hint, 0 for none; null: all that fit, or 15 without a drafter
lookup: false  # beside the drafter, draft from what came earlier in the prompt and the output
recycle: false  # favour in each draft what the target picked beyond the last refused one
prefix_cache: true  # skip the start of a prompt that an earlier one had; evaluation never does
saved_states: 16  # the most recurrent states that the prefix cache keeps of a hybrid target
exact: null  # true: the same output to the bit with any drafter and batch, on a GPU; null: where it is cheap
