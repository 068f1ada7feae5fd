kind: dflash2  # the method; choose it with drafter=, which also sets its defaults
path: null  # a trained drafter's folder or hub id, to use or to train further
full_head: false  # draft from every token, and not only from those that training saw
block_size: ${if_new:${by_device:8,16}}  # the anchor and the drafts; the drafter at `path` keeps its own
code: null  # your own Method, or Drafter with drafter=custom: file.py:Class or package.module:Class
options: {}  # the method's own settings, or the arguments of your class

# The architecture of a new drafter
layers: ${by_device:2,4}  # how many layers a new drafter has
sliding_layers: 0  # how many of the first layers see only a window
sliding_window: 4096  # that window, in tokens
intermediate_size: null  # the width of its MLP; null: as the target
heads: null  # its attention heads; null: as the target
kv_heads: null  # its key and value heads; null: as the target
head_dim: null  # the size of a head; null: as the target
rope_theta: null  # its RoPE base; null: as the target
feature_layers: 4  # how many of the target's layers it reads
target_layer_ids: null  # which of the target's layers it reads, from 0, in place of feature_layers
mask_token_id: null  # fills a block's masked slots; null: the highest id that the training data does not use
convolution: true  # DFlash2's local convolution; false leaves it in the checkpoint, doing nothing
conv_kernel_size: 2  # slots that the convolution mixes
conv_group_size: 16  # channels that share one of its input-dependent weights
selector: true  # DFlash2's selector; false leaves it in the checkpoint, doing nothing
selector_rank: 256  # the width of the selector's tables
selector_top_k: 16  # candidates that it picks among at each slot
