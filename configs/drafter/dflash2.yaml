kind: dflash2
path: null  # a trained drafter's folder or hub id, to use or to train further
full_head: false  # draft from every token, and not only from those that training saw
block_size: ${if_new:${by_device:8,16}}  # in training: the anchor and the drafts; the drafter at `path` keeps its own
code: null  # your own Method, or Drafter with drafter=custom: file.py:Class or package.module:Class
options: {}  # and the arguments of that class

# The architecture of a new drafter
layers: ${by_device:2,4}
sliding_layers: 0  # how many of the first layers see only a window
sliding_window: 4096
intermediate_size: null  # null, here and in the next four: as the target
heads: null
kv_heads: null
head_dim: null
rope_theta: null
feature_layers: 4  # how many of the target's layers it reads
target_layer_ids: null  # or which, from 0
mask_token_id: null  # null: the highest id that the training data does not use
convolution: true  # this and the rest are DFlash2's; false leaves a part in the checkpoint, doing nothing
conv_kernel_size: 2
conv_group_size: 16
selector: true
selector_rank: 256
selector_top_k: 16
