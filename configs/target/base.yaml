path: ???  # the model to speed up: a hub id or a folder
dtype: auto  # of evaluation and generation; auto is bfloat16 on a GPU and float32 on a CPU
backend: auto  # whose kernels to run: auto, cuda, triton or reference (plain PyTorch)
fuse_quantization: true  # false rounds a quantized layer's input in a pass of its own, for comparison
fp4_activations: null  # 4-bit inputs for NVFP4 layers; null: on Blackwell only; true emulates them elsewhere
generation_config: ignore  # apply takes the checkpoint's own settings where you give none
instruction: Convert this page to docling.  # a parser's prompt; the page comes first, or where {image} stands
page_edge: null  # pixels on a page's longest edge; null: 2048 for a PDF, and an image as it is
