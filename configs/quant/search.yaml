format: search  # of the layers that no pattern names: search, bf16 (as they are), fp8 or nvfp4
max_size: 0.45  # the search's budget, as a share of the layers' BF16 bytes, scales counted
max_kl: null  # or, in its place, the most KL per token; the search then takes the fewest bytes
bf16: []  # layers to leave as they are, by patterns such as *.down_proj; the widest format that matches wins
fp8: []  # patterns of layers to hold in FP8
nvfp4: []  # patterns of layers to hold in NVFP4
head: bf16  # the format of the output head, which no budget of bytes counts
fp8_activations: true  # false quantizes only the weights of FP8 layers
calibrate: true  # fit scales and rounding to the activations seen; false rounds each weight to the nearest
calibration_prompts: ${by_device:32,64}  # prompts whose activations the rounding is fitted to
sensitivity_prompts: ${by_device:2,16}  # prompts that measure what each layer's rounding costs; read twice a layer
compare: true  # also measure other budgets and recipes
decode: ${by_device:false,true}  # also decode the held-out prompts, for text similarity and, with drafter.path, acceptance
