choices:
  export:
    export.layout: [dflash, speculators]
  quantize:
    quant.format: [search, bf16, fp8, nvfp4]
    quant.head: [bf16, fp8, nvfp4]
  run:
    drafter.kind: [dflash, dflash2, ngram, model, custom, none]
    engine.draft: [chain, tree, auto]
    engine.drafter_format: [bf16, fp8, nvfp4]
    engine.drafter_head_format: [bf16, fp8, nvfp4]
    engine.recurrent_cache: [replay, snapshots]
    train.codebooks: [derived, free]
    train.dtype: [fastest, bfloat16, float32]
    train.features: [memory, online, disk]
    train.loss: [auto, cross_entropy, kl, total_variation]
    train.optimizer: [adamw, muon]
    train.responses: [regenerate, given]
    train.slot_weights: [auto, decay, dpace]
    train.vocabulary: [seen, full]
    wandb.mode: [auto, online, offline, disabled]
engine_attributes: [target, max_batch, max_len, uses_graphs]
engine_settings: {cache_tokens: null, draft: chain, drafter_format: bf16, drafter_head_format: bf16, graphs: null, hint_tokens: null,
  max_batch: 8, max_len: null, overlap: null, page_size: 64, prefill_tokens: 8192, recurrent_cache: replay, tree_nodes: null}
exports:
  DraftInput:
    __init__: [POSITIONAL_OR_KEYWORD self, POSITIONAL_OR_KEYWORD batch, POSITIONAL_OR_KEYWORD anchors, POSITIONAL_OR_KEYWORD
        tokens, POSITIONAL_OR_KEYWORD temperature, POSITIONAL_OR_KEYWORD seeds, POSITIONAL_OR_KEYWORD hinted=False]
    anchors: null
    batch: null
    hinted: null
    seeds: null
    temperature: null
    tokens: null
  Drafter:
    attach: [POSITIONAL_OR_KEYWORD self, POSITIONAL_OR_KEYWORD target, POSITIONAL_OR_KEYWORD layout]
    block_size: null
    cached_per_token: [POSITIONAL_OR_KEYWORD self, POSITIONAL_OR_KEYWORD target]
    commit: [POSITIONAL_OR_KEYWORD self, POSITIONAL_OR_KEYWORD batch, POSITIONAL_OR_KEYWORD kept]
    feature_layers: null
    graph_safe: null
    observe: [POSITIONAL_OR_KEYWORD self, POSITIONAL_OR_KEYWORD batch, POSITIONAL_OR_KEYWORD tokens, POSITIONAL_OR_KEYWORD
        features]
    propose: [POSITIONAL_OR_KEYWORD self, POSITIONAL_OR_KEYWORD request]
    reset: [POSITIONAL_OR_KEYWORD self, POSITIONAL_OR_KEYWORD slot]
  Engine:
    __init__: [POSITIONAL_OR_KEYWORD self, POSITIONAL_OR_KEYWORD target, POSITIONAL_OR_KEYWORD drafter=None, POSITIONAL_OR_KEYWORD
        settings=None]
    abort: [POSITIONAL_OR_KEYWORD self, POSITIONAL_OR_KEYWORD output]
    add: [POSITIONAL_OR_KEYWORD self, POSITIONAL_OR_KEYWORD prompt, POSITIONAL_OR_KEYWORD params=None, KEYWORD_ONLY logprobs=None,
      KEYWORD_ONLY hint=None]
    busy: null
    from_pretrained: [POSITIONAL_OR_KEYWORD target, POSITIONAL_OR_KEYWORD drafter=None, POSITIONAL_OR_KEYWORD device='auto',
      POSITIONAL_OR_KEYWORD dtype='auto', POSITIONAL_OR_KEYWORD max_batch=8, POSITIONAL_OR_KEYWORD max_len=None, KEYWORD_ONLY
        backend='auto', KEYWORD_ONLY fuse_quantization=True, KEYWORD_ONLY fp4_activations=None, VAR_KEYWORD settings]
    generate: [POSITIONAL_OR_KEYWORD self, POSITIONAL_OR_KEYWORD prompts, POSITIONAL_OR_KEYWORD params=None, KEYWORD_ONLY
        hints=None]
    step: [POSITIONAL_OR_KEYWORD self]
    stream: [POSITIONAL_OR_KEYWORD self, POSITIONAL_OR_KEYWORD prompts, POSITIONAL_OR_KEYWORD params=None, KEYWORD_ONLY
        hints=None]
    warm_up: [POSITIONAL_OR_KEYWORD self, POSITIONAL_OR_KEYWORD params=None, KEYWORD_ONLY logprobs=None, KEYWORD_ONLY hints=False]
  Output:
    __init__: [POSITIONAL_OR_KEYWORD self, POSITIONAL_OR_KEYWORD request_id, POSITIONAL_OR_KEYWORD prompt_token_ids, POSITIONAL_OR_KEYWORD
        _stream, POSITIONAL_OR_KEYWORD token_ids=<factory>, POSITIONAL_OR_KEYWORD step_lengths=<factory>, POSITIONAL_OR_KEYWORD
        refused_ids=<factory>, POSITIONAL_OR_KEYWORD finish_reason=None, POSITIONAL_OR_KEYWORD slot=-1, POSITIONAL_OR_KEYWORD
        added_at=<factory>, POSITIONAL_OR_KEYWORD first_token_at=0.0, POSITIONAL_OR_KEYWORD last_token_at=0.0, POSITIONAL_OR_KEYWORD
        logprobs=<factory>, POSITIONAL_OR_KEYWORD step_drafts=<factory>, POSITIONAL_OR_KEYWORD _characters_read=0]
    added_at: null
    finish_reason: null
    first_token_at: null
    last_token_at: null
    logprobs: null
    new_text: [POSITIONAL_OR_KEYWORD self]
    prompt_token_ids: null
    refused_ids: null
    request_id: null
    slot: null
    step_drafts: null
    step_lengths: null
    text: null
    token_ids: null
  Proposal:
    __init__: [POSITIONAL_OR_KEYWORD self, POSITIONAL_OR_KEYWORD tokens, POSITIONAL_OR_KEYWORD candidates=None, POSITIONAL_OR_KEYWORD
        scores=None, POSITIONAL_OR_KEYWORD pair_scores=None]
    candidates: null
    pair_scores: null
    scores: null
    tokens: null
  SamplingParams:
    __init__: [POSITIONAL_OR_KEYWORD self, POSITIONAL_OR_KEYWORD max_tokens=256, POSITIONAL_OR_KEYWORD temperature=0.0,
      POSITIONAL_OR_KEYWORD top_p=1.0, POSITIONAL_OR_KEYWORD top_k=0, POSITIONAL_OR_KEYWORD min_p=0.0, POSITIONAL_OR_KEYWORD
        repetition_penalty=1.0, POSITIONAL_OR_KEYWORD frequency_penalty=0.0, POSITIONAL_OR_KEYWORD presence_penalty=0.0,
      POSITIONAL_OR_KEYWORD seed=None, POSITIONAL_OR_KEYWORD stop=None, POSITIONAL_OR_KEYWORD stop_token_ids=None, POSITIONAL_OR_KEYWORD
        ignore_eos=False]
    for_request: [POSITIONAL_OR_KEYWORD self, POSITIONAL_OR_KEYWORD number]
    frequency_penalty: null
    ignore_eos: null
    max_tokens: null
    min_p: null
    penalizes: null
    presence_penalty: null
    repetition_penalty: null
    seed: null
    stop: null
    stop_strings: null
    stop_token_ids: null
    temperature: null
    top_k: null
    top_p: null
    truncates: null
  SpecdecError: {}
flags: [--cfg, --config-dir, --config-name, --config-path, --experimental-rerun, --help, --hydra-help, --info, --multirun,
  --package, --resolve, --run, --shell-completion, --version, -c, -cd, -cn, -cp, -h, -i, -m, -p, -r, -sc]
keys:
  bench:
    device: cpu
    drafts.batch_sizes: [1, 8, 32, 128]
    drafts.data: null
    drafts.drafter: null
    drafts.full_head: true
    drafts.max_tokens: 1024
    drafts.prompts: 32
    drafts.steps: 300
    drafts.target: HuggingFaceTB/SmolLM2-135M-Instruct
    drafts.temperature: 0.0
    drafts.tree_sizes: [8, 16, 32, 64]
    out: runs/bench
    quantized.gemms: [bf16, fp8, nvfp4_weights, torch_fp8_unscaled]
    quantized.launches: []
    quantized.rows: [16, 128]
    recurrent.backends: [cuda, triton]
    recurrent.batch_sizes: [1, 8, 12]
    recurrent.flushing: 0.5
    recurrent.key_dim: 128
    recurrent.key_heads: 16
    recurrent.layers: 24
    recurrent.value_dim: 128
    recurrent.value_heads: 32
    recurrent.window: 16
    seed: 0
    server.clients: 8
    server.data: null
    server.drafter: null
    server.max_tokens: 1024
    server.requests: 64
    server.target: HuggingFaceTB/SmolLM2-135M-Instruct
    standard.batch_sizes: [1, 8]
    standard.dtype: auto
    standard.fewest_kept: 8
    standard.ladder:
      CUDA kernel: {backend: cuda}
      DFlash: {drafter: dflash}
      DFlash2: {drafter: dflash2}
      FP8: {format: fp8}
      ReplaySSM: {recurrent_cache: replay}
      fused quantization: {fuse_quantization: true}
      overlapped host work: {overlap: true}
      plain BF16: {backend: triton, drafter: none, format: bf16, fuse_quantization: false, overlap: false, recurrent_cache: snapshots}
    standard.new_tokens: 1500
    standard.prompt_tokens: 2048
    standard.setup.backend: auto
    standard.setup.drafter: dflash2
    standard.setup.format: fp8
    standard.setup.fuse_quantization: true
    standard.setup.overlap: true
    standard.setup.recurrent_cache: replay
    standard.shape: qwen3.5-4b
    standard.temperature: 0.0
    standard.top_p: 1.0
    suites: [kernels, memory]
    training.activation_checkpointing: false
    training.anchors: 512
    training.optimizer: adamw
    training.shape: qwen3.5-4b
    training.steps: 20
    training.tokens: 3072
  evaluate:
    data.excluded_documents: []
    data.held_out: 32
    data.held_out_documents: []
    data.instruction: Convert this page to docling.
    data.max_train: 400
    data.path: null
    data.prompt_column: null
    data.response_column: null
    data.split: null
    data.subset: null
    data.template: null
    data.workers: null
    device: cpu
    drafter.block_size: 8
    drafter.code: null
    drafter.conv_group_size: 16
    drafter.conv_kernel_size: 2
    drafter.convolution: true
    drafter.feature_layers: 4
    drafter.full_head: false
    drafter.head_dim: null
    drafter.heads: null
    drafter.intermediate_size: null
    drafter.kind: dflash2
    drafter.kv_heads: null
    drafter.layers: 2
    drafter.mask_token_id: null
    drafter.options: {}
    drafter.path: null
    drafter.rope_theta: null
    drafter.selector: true
    drafter.selector_rank: 256
    drafter.selector_top_k: 16
    drafter.sliding_layers: 0
    drafter.sliding_window: 4096
    drafter.target_layer_ids: null
    engine.cache_tokens: null
    engine.draft: chain
    engine.drafter_format: bf16
    engine.drafter_head_format: bf16
    engine.graphs: null
    engine.hint_tokens: null
    engine.max_batch: 32
    engine.max_len: null
    engine.overlap: null
    engine.page_size: 64
    engine.prefill_tokens: 1024
    engine.recurrent_cache: replay
    engine.tree_nodes: null
    evaluate.batch_sizes: [1]
    evaluate.held_out_from: null
    evaluate.original: null
    evaluate.prompts: 32
    evaluate.timed_prompts: 8
    evaluate.transformers: false
    hints: true
    out: runs/SmolLM2-135M-Instruct
    overwrite: false
    regenerate.max_batch: 128
    sampling.frequency_penalty: 0.0
    sampling.ignore_eos: false
    sampling.max_tokens: null
    sampling.min_p: 0.0
    sampling.presence_penalty: 0.0
    sampling.repetition_penalty: 1.0
    sampling.seed: 0
    sampling.stop: []
    sampling.stop_token_ids: []
    sampling.temperature: 0.0
    sampling.top_k: 0
    sampling.top_p: 1.0
    seed: 0
    target.backend: auto
    target.dtype: auto
    target.fp4_activations: null
    target.fuse_quantization: true
    target.path: HuggingFaceTB/SmolLM2-135M-Instruct
    train.accumulation: 1
    train.activation_checkpointing: false
    train.anchors: 64
    train.checkpoint_seconds: 30
    train.clip: 1.0
    train.codebooks: derived
    train.compile: false
    train.cooldown: 0.8
    train.decay_gamma: null
    train.dtype: fastest
    train.feature_dropout: 0.0
    train.features: memory
    train.features_dir: null
    train.fp8_features: false
    train.learning_rate: 0.002
    train.log_every: 20
    train.loss: auto
    train.optimizer: adamw
    train.responses: regenerate
    train.selector_weight: 1.0
    train.slot_weights: auto
    train.steps: 500
    train.tokens: 512
    train.validate_every: null
    train.validation_prompts: 16
    train.vocabulary: seen
    train.warmup: 0.04
    train.weight_decay: 0.1
    wandb.group: null
    wandb.mode: auto
    wandb.name: null
    wandb.project: specdec
  export:
    data.excluded_documents: []
    data.held_out: 32
    data.held_out_documents: []
    data.instruction: Convert this page to docling.
    data.max_train: 400
    data.path: null
    data.prompt_column: null
    data.response_column: null
    data.split: null
    data.subset: null
    data.template: null
    data.workers: null
    device: cpu
    drafter.block_size: 8
    drafter.code: null
    drafter.conv_group_size: 16
    drafter.conv_kernel_size: 2
    drafter.convolution: true
    drafter.feature_layers: 4
    drafter.full_head: false
    drafter.head_dim: null
    drafter.heads: null
    drafter.intermediate_size: null
    drafter.kind: dflash2
    drafter.kv_heads: null
    drafter.layers: 2
    drafter.mask_token_id: null
    drafter.options: {}
    drafter.path: null
    drafter.rope_theta: null
    drafter.selector: true
    drafter.selector_rank: 256
    drafter.selector_top_k: 16
    drafter.sliding_layers: 0
    drafter.sliding_window: 4096
    drafter.target_layer_ids: null
    engine.cache_tokens: null
    engine.draft: chain
    engine.drafter_format: bf16
    engine.drafter_head_format: bf16
    engine.graphs: null
    engine.hint_tokens: null
    engine.max_batch: 32
    engine.max_len: null
    engine.overlap: null
    engine.page_size: 64
    engine.prefill_tokens: 1024
    engine.recurrent_cache: replay
    engine.tree_nodes: null
    evaluate.batch_sizes: [1]
    evaluate.held_out_from: null
    evaluate.original: null
    evaluate.prompts: 32
    evaluate.timed_prompts: 8
    evaluate.transformers: false
    export.check: false
    export.layout: dflash
    export.measure: true
    hints: true
    out: runs/SmolLM2-135M-Instruct
    overwrite: false
    regenerate.max_batch: 128
    sampling.frequency_penalty: 0.0
    sampling.ignore_eos: false
    sampling.max_tokens: null
    sampling.min_p: 0.0
    sampling.presence_penalty: 0.0
    sampling.repetition_penalty: 1.0
    sampling.seed: 0
    sampling.stop: []
    sampling.stop_token_ids: []
    sampling.temperature: 0.0
    sampling.top_k: 0
    sampling.top_p: 1.0
    seed: 0
    target.backend: auto
    target.dtype: auto
    target.fp4_activations: null
    target.fuse_quantization: true
    target.path: HuggingFaceTB/SmolLM2-135M-Instruct
    train.accumulation: 1
    train.activation_checkpointing: false
    train.anchors: 64
    train.checkpoint_seconds: 30
    train.clip: 1.0
    train.codebooks: derived
    train.compile: false
    train.cooldown: 0.8
    train.decay_gamma: null
    train.dtype: fastest
    train.feature_dropout: 0.0
    train.features: memory
    train.features_dir: null
    train.fp8_features: false
    train.learning_rate: 0.002
    train.log_every: 20
    train.loss: auto
    train.optimizer: adamw
    train.responses: regenerate
    train.selector_weight: 1.0
    train.slot_weights: auto
    train.steps: 500
    train.tokens: 512
    train.validate_every: null
    train.validation_prompts: 16
    train.vocabulary: seen
    train.warmup: 0.04
    train.weight_decay: 0.1
    wandb.group: null
    wandb.mode: auto
    wandb.name: null
    wandb.project: specdec
  generate:
    data.excluded_documents: []
    data.held_out: 32
    data.held_out_documents: []
    data.instruction: Convert this page to docling.
    data.max_train: 400
    data.path: null
    data.prompt_column: null
    data.response_column: null
    data.split: null
    data.subset: null
    data.template: null
    data.workers: null
    device: cpu
    drafter.block_size: 8
    drafter.code: null
    drafter.conv_group_size: 16
    drafter.conv_kernel_size: 2
    drafter.convolution: true
    drafter.feature_layers: 4
    drafter.full_head: false
    drafter.head_dim: null
    drafter.heads: null
    drafter.intermediate_size: null
    drafter.kind: dflash2
    drafter.kv_heads: null
    drafter.layers: 2
    drafter.mask_token_id: null
    drafter.options: {}
    drafter.path: null
    drafter.rope_theta: null
    drafter.selector: true
    drafter.selector_rank: 256
    drafter.selector_top_k: 16
    drafter.sliding_layers: 0
    drafter.sliding_window: 4096
    drafter.target_layer_ids: null
    engine.cache_tokens: null
    engine.draft: chain
    engine.drafter_format: bf16
    engine.drafter_head_format: bf16
    engine.graphs: null
    engine.hint_tokens: null
    engine.max_batch: 32
    engine.max_len: null
    engine.overlap: null
    engine.page_size: 64
    engine.prefill_tokens: 1024
    engine.recurrent_cache: replay
    engine.tree_nodes: null
    evaluate.batch_sizes: [1]
    evaluate.held_out_from: null
    evaluate.original: null
    evaluate.prompts: 32
    evaluate.timed_prompts: 8
    evaluate.transformers: false
    hints: true
    out: runs/SmolLM2-135M-Instruct
    overwrite: false
    prompt: null
    regenerate.max_batch: 128
    sampling.frequency_penalty: 0.0
    sampling.ignore_eos: false
    sampling.max_tokens: null
    sampling.min_p: 0.0
    sampling.presence_penalty: 0.0
    sampling.repetition_penalty: 1.0
    sampling.seed: 0
    sampling.stop: []
    sampling.stop_token_ids: []
    sampling.temperature: 0.0
    sampling.top_k: 0
    sampling.top_p: 1.0
    seed: 0
    target.backend: auto
    target.dtype: auto
    target.fp4_activations: null
    target.fuse_quantization: true
    target.path: HuggingFaceTB/SmolLM2-135M-Instruct
    train.accumulation: 1
    train.activation_checkpointing: false
    train.anchors: 64
    train.checkpoint_seconds: 30
    train.clip: 1.0
    train.codebooks: derived
    train.compile: false
    train.cooldown: 0.8
    train.decay_gamma: null
    train.dtype: fastest
    train.feature_dropout: 0.0
    train.features: memory
    train.features_dir: null
    train.fp8_features: false
    train.learning_rate: 0.002
    train.log_every: 20
    train.loss: auto
    train.optimizer: adamw
    train.responses: regenerate
    train.selector_weight: 1.0
    train.slot_weights: auto
    train.steps: 500
    train.tokens: 512
    train.validate_every: null
    train.validation_prompts: 16
    train.vocabulary: seen
    train.warmup: 0.04
    train.weight_decay: 0.1
    wandb.group: null
    wandb.mode: auto
    wandb.name: null
    wandb.project: specdec
  quantize:
    data.excluded_documents: []
    data.held_out: 32
    data.held_out_documents: []
    data.instruction: Convert this page to docling.
    data.max_train: 400
    data.path: null
    data.prompt_column: null
    data.response_column: null
    data.split: null
    data.subset: null
    data.template: null
    data.workers: null
    device: cpu
    drafter.block_size: 8
    drafter.code: null
    drafter.conv_group_size: 16
    drafter.conv_kernel_size: 2
    drafter.convolution: true
    drafter.feature_layers: 4
    drafter.full_head: false
    drafter.head_dim: null
    drafter.heads: null
    drafter.intermediate_size: null
    drafter.kind: dflash2
    drafter.kv_heads: null
    drafter.layers: 2
    drafter.mask_token_id: null
    drafter.options: {}
    drafter.path: null
    drafter.rope_theta: null
    drafter.selector: true
    drafter.selector_rank: 256
    drafter.selector_top_k: 16
    drafter.sliding_layers: 0
    drafter.sliding_window: 4096
    drafter.target_layer_ids: null
    engine.cache_tokens: null
    engine.draft: chain
    engine.drafter_format: bf16
    engine.drafter_head_format: bf16
    engine.graphs: null
    engine.hint_tokens: null
    engine.max_batch: 32
    engine.max_len: null
    engine.overlap: null
    engine.page_size: 64
    engine.prefill_tokens: 1024
    engine.recurrent_cache: replay
    engine.tree_nodes: null
    evaluate.batch_sizes: [1]
    evaluate.held_out_from: null
    evaluate.original: null
    evaluate.prompts: 8
    evaluate.timed_prompts: 8
    evaluate.transformers: false
    hints: true
    out: runs/SmolLM2-135M-Instruct
    overwrite: false
    quant.bf16: []
    quant.calibrate: true
    quant.calibration_prompts: 32
    quant.compare: true
    quant.decode: false
    quant.format: search
    quant.fp8: []
    quant.fp8_activations: true
    quant.head: bf16
    quant.max_kl: null
    quant.max_size: 0.45
    quant.nvfp4: []
    quant.sensitivity_prompts: 2
    regenerate.max_batch: 128
    sampling.frequency_penalty: 0.0
    sampling.ignore_eos: false
    sampling.max_tokens: null
    sampling.min_p: 0.0
    sampling.presence_penalty: 0.0
    sampling.repetition_penalty: 1.0
    sampling.seed: 0
    sampling.stop: []
    sampling.stop_token_ids: []
    sampling.temperature: 0.0
    sampling.top_k: 0
    sampling.top_p: 1.0
    seed: 0
    target.backend: auto
    target.dtype: auto
    target.fp4_activations: null
    target.fuse_quantization: true
    target.path: HuggingFaceTB/SmolLM2-135M-Instruct
    train.accumulation: 1
    train.activation_checkpointing: false
    train.anchors: 64
    train.checkpoint_seconds: 30
    train.clip: 1.0
    train.codebooks: derived
    train.compile: false
    train.cooldown: 0.8
    train.decay_gamma: null
    train.dtype: fastest
    train.feature_dropout: 0.0
    train.features: memory
    train.features_dir: null
    train.fp8_features: false
    train.learning_rate: 0.002
    train.log_every: 20
    train.loss: auto
    train.optimizer: adamw
    train.responses: regenerate
    train.selector_weight: 1.0
    train.slot_weights: auto
    train.steps: 500
    train.tokens: 512
    train.validate_every: null
    train.validation_prompts: 16
    train.vocabulary: seen
    train.warmup: 0.04
    train.weight_decay: 0.1
    wandb.group: null
    wandb.mode: auto
    wandb.name: null
    wandb.project: specdec
  regenerate:
    data.excluded_documents: []
    data.held_out: 32
    data.held_out_documents: []
    data.instruction: Convert this page to docling.
    data.max_train: 400
    data.path: null
    data.prompt_column: null
    data.response_column: null
    data.split: null
    data.subset: null
    data.template: null
    data.workers: null
    device: cpu
    drafter.block_size: 8
    drafter.code: null
    drafter.conv_group_size: 16
    drafter.conv_kernel_size: 2
    drafter.convolution: true
    drafter.feature_layers: 4
    drafter.full_head: false
    drafter.head_dim: null
    drafter.heads: null
    drafter.intermediate_size: null
    drafter.kind: dflash2
    drafter.kv_heads: null
    drafter.layers: 2
    drafter.mask_token_id: null
    drafter.options: {}
    drafter.path: null
    drafter.rope_theta: null
    drafter.selector: true
    drafter.selector_rank: 256
    drafter.selector_top_k: 16
    drafter.sliding_layers: 0
    drafter.sliding_window: 4096
    drafter.target_layer_ids: null
    engine.cache_tokens: null
    engine.draft: chain
    engine.drafter_format: bf16
    engine.drafter_head_format: bf16
    engine.graphs: null
    engine.hint_tokens: null
    engine.max_batch: 32
    engine.max_len: null
    engine.overlap: null
    engine.page_size: 64
    engine.prefill_tokens: 1024
    engine.recurrent_cache: replay
    engine.tree_nodes: null
    evaluate.batch_sizes: [1]
    evaluate.held_out_from: null
    evaluate.original: null
    evaluate.prompts: 32
    evaluate.timed_prompts: 8
    evaluate.transformers: false
    hints: true
    out: runs/SmolLM2-135M-Instruct
    overwrite: false
    regenerate.max_batch: 128
    sampling.frequency_penalty: 0.0
    sampling.ignore_eos: false
    sampling.max_tokens: null
    sampling.min_p: 0.0
    sampling.presence_penalty: 0.0
    sampling.repetition_penalty: 1.0
    sampling.seed: 0
    sampling.stop: []
    sampling.stop_token_ids: []
    sampling.temperature: 0.0
    sampling.top_k: 0
    sampling.top_p: 1.0
    seed: 0
    target.backend: auto
    target.dtype: auto
    target.fp4_activations: null
    target.fuse_quantization: true
    target.path: HuggingFaceTB/SmolLM2-135M-Instruct
    train.accumulation: 1
    train.activation_checkpointing: false
    train.anchors: 64
    train.checkpoint_seconds: 30
    train.clip: 1.0
    train.codebooks: derived
    train.compile: false
    train.cooldown: 0.8
    train.decay_gamma: null
    train.dtype: fastest
    train.feature_dropout: 0.0
    train.features: memory
    train.features_dir: null
    train.fp8_features: false
    train.learning_rate: 0.002
    train.log_every: 20
    train.loss: auto
    train.optimizer: adamw
    train.responses: regenerate
    train.selector_weight: 1.0
    train.slot_weights: auto
    train.steps: 500
    train.tokens: 512
    train.validate_every: null
    train.validation_prompts: 16
    train.vocabulary: seen
    train.warmup: 0.04
    train.weight_decay: 0.1
    wandb.group: null
    wandb.mode: auto
    wandb.name: null
    wandb.project: specdec
  report: {data.path: null, max_outputs: 256, max_pages: 24, out: runs, runs: null, target.path: null}
  run:
    data.excluded_documents: []
    data.held_out: 32
    data.held_out_documents: []
    data.instruction: Convert this page to docling.
    data.max_train: 400
    data.path: null
    data.prompt_column: null
    data.response_column: null
    data.split: null
    data.subset: null
    data.template: null
    data.workers: null
    device: cpu
    drafter.block_size: 8
    drafter.code: null
    drafter.conv_group_size: 16
    drafter.conv_kernel_size: 2
    drafter.convolution: true
    drafter.feature_layers: 4
    drafter.full_head: false
    drafter.head_dim: null
    drafter.heads: null
    drafter.intermediate_size: null
    drafter.kind: dflash2
    drafter.kv_heads: null
    drafter.layers: 2
    drafter.mask_token_id: null
    drafter.options: {}
    drafter.path: null
    drafter.rope_theta: null
    drafter.selector: true
    drafter.selector_rank: 256
    drafter.selector_top_k: 16
    drafter.sliding_layers: 0
    drafter.sliding_window: 4096
    drafter.target_layer_ids: null
    engine.cache_tokens: null
    engine.draft: chain
    engine.drafter_format: bf16
    engine.drafter_head_format: bf16
    engine.graphs: null
    engine.hint_tokens: null
    engine.max_batch: 32
    engine.max_len: null
    engine.overlap: null
    engine.page_size: 64
    engine.prefill_tokens: 1024
    engine.recurrent_cache: replay
    engine.tree_nodes: null
    evaluate.batch_sizes: [1]
    evaluate.held_out_from: null
    evaluate.original: null
    evaluate.prompts: 32
    evaluate.timed_prompts: 8
    evaluate.transformers: false
    hints: true
    out: runs/SmolLM2-135M-Instruct
    overwrite: false
    regenerate.max_batch: 128
    sampling.frequency_penalty: 0.0
    sampling.ignore_eos: false
    sampling.max_tokens: null
    sampling.min_p: 0.0
    sampling.presence_penalty: 0.0
    sampling.repetition_penalty: 1.0
    sampling.seed: 0
    sampling.stop: []
    sampling.stop_token_ids: []
    sampling.temperature: 0.0
    sampling.top_k: 0
    sampling.top_p: 1.0
    seed: 0
    target.backend: auto
    target.dtype: auto
    target.fp4_activations: null
    target.fuse_quantization: true
    target.path: HuggingFaceTB/SmolLM2-135M-Instruct
    train.accumulation: 1
    train.activation_checkpointing: false
    train.anchors: 64
    train.checkpoint_seconds: 30
    train.clip: 1.0
    train.codebooks: derived
    train.compile: false
    train.cooldown: 0.8
    train.decay_gamma: null
    train.dtype: fastest
    train.feature_dropout: 0.0
    train.features: memory
    train.features_dir: null
    train.fp8_features: false
    train.learning_rate: 0.002
    train.log_every: 20
    train.loss: auto
    train.optimizer: adamw
    train.responses: regenerate
    train.selector_weight: 1.0
    train.slot_weights: auto
    train.steps: 500
    train.tokens: 512
    train.validate_every: null
    train.validation_prompts: 16
    train.vocabulary: seen
    train.warmup: 0.04
    train.weight_decay: 0.1
    wandb.group: null
    wandb.mode: auto
    wandb.name: null
    wandb.project: specdec
  serve:
    device: cpu
    drafter.block_size: 8
    drafter.code: null
    drafter.conv_group_size: 16
    drafter.conv_kernel_size: 2
    drafter.convolution: true
    drafter.feature_layers: 4
    drafter.full_head: false
    drafter.head_dim: null
    drafter.heads: null
    drafter.intermediate_size: null
    drafter.kind: dflash2
    drafter.kv_heads: null
    drafter.layers: 2
    drafter.mask_token_id: null
    drafter.options: {}
    drafter.path: null
    drafter.rope_theta: null
    drafter.selector: true
    drafter.selector_rank: 256
    drafter.selector_top_k: 16
    drafter.sliding_layers: 0
    drafter.sliding_window: 4096
    drafter.target_layer_ids: null
    engine.cache_tokens: null
    engine.draft: chain
    engine.drafter_format: bf16
    engine.drafter_head_format: bf16
    engine.graphs: null
    engine.hint_tokens: null
    engine.max_batch: 8
    engine.max_len: null
    engine.overlap: null
    engine.page_size: 64
    engine.prefill_tokens: 1024
    engine.recurrent_cache: replay
    engine.tree_nodes: null
    out: .
    server.api_key: null
    server.host: 127.0.0.1
    server.max_body_bytes: 33554432
    server.max_images: 16
    server.max_pixels: 40000000
    server.max_queue: 256
    server.model_name: HuggingFaceTB/SmolLM2-135M-Instruct
    server.port: 8000
    server.shutdown_seconds: 600
    server.upload_seconds: 60
    target.backend: auto
    target.dtype: auto
    target.fp4_activations: null
    target.fuse_quantization: true
    target.path: HuggingFaceTB/SmolLM2-135M-Instruct
  train:
    data.excluded_documents: []
    data.held_out: 32
    data.held_out_documents: []
    data.instruction: Convert this page to docling.
    data.max_train: 400
    data.path: null
    data.prompt_column: null
    data.response_column: null
    data.split: null
    data.subset: null
    data.template: null
    data.workers: null
    device: cpu
    drafter.block_size: 8
    drafter.code: null
    drafter.conv_group_size: 16
    drafter.conv_kernel_size: 2
    drafter.convolution: true
    drafter.feature_layers: 4
    drafter.full_head: false
    drafter.head_dim: null
    drafter.heads: null
    drafter.intermediate_size: null
    drafter.kind: dflash2
    drafter.kv_heads: null
    drafter.layers: 2
    drafter.mask_token_id: null
    drafter.options: {}
    drafter.path: null
    drafter.rope_theta: null
    drafter.selector: true
    drafter.selector_rank: 256
    drafter.selector_top_k: 16
    drafter.sliding_layers: 0
    drafter.sliding_window: 4096
    drafter.target_layer_ids: null
    engine.cache_tokens: null
    engine.draft: chain
    engine.drafter_format: bf16
    engine.drafter_head_format: bf16
    engine.graphs: null
    engine.hint_tokens: null
    engine.max_batch: 32
    engine.max_len: null
    engine.overlap: null
    engine.page_size: 64
    engine.prefill_tokens: 1024
    engine.recurrent_cache: replay
    engine.tree_nodes: null
    evaluate.batch_sizes: [1]
    evaluate.held_out_from: null
    evaluate.original: null
    evaluate.prompts: 32
    evaluate.timed_prompts: 8
    evaluate.transformers: false
    hints: true
    out: runs/SmolLM2-135M-Instruct
    overwrite: false
    regenerate.max_batch: 128
    sampling.frequency_penalty: 0.0
    sampling.ignore_eos: false
    sampling.max_tokens: null
    sampling.min_p: 0.0
    sampling.presence_penalty: 0.0
    sampling.repetition_penalty: 1.0
    sampling.seed: 0
    sampling.stop: []
    sampling.stop_token_ids: []
    sampling.temperature: 0.0
    sampling.top_k: 0
    sampling.top_p: 1.0
    seed: 0
    target.backend: auto
    target.dtype: auto
    target.fp4_activations: null
    target.fuse_quantization: true
    target.path: HuggingFaceTB/SmolLM2-135M-Instruct
    train.accumulation: 1
    train.activation_checkpointing: false
    train.anchors: 64
    train.checkpoint_seconds: 30
    train.clip: 1.0
    train.codebooks: derived
    train.compile: false
    train.cooldown: 0.8
    train.decay_gamma: null
    train.dtype: fastest
    train.feature_dropout: 0.0
    train.features: memory
    train.features_dir: null
    train.fp8_features: false
    train.learning_rate: 0.002
    train.log_every: 20
    train.loss: auto
    train.optimizer: adamw
    train.responses: regenerate
    train.selector_weight: 1.0
    train.slot_weights: auto
    train.steps: 500
    train.tokens: 512
    train.validate_every: null
    train.validation_prompts: 16
    train.vocabulary: seen
    train.warmup: 0.04
    train.weight_decay: 0.1
    wandb.group: null
    wandb.mode: auto
    wandb.name: null
    wandb.project: specdec
metrics: [specdec_accepted_tokens, specdec_completion_tokens, specdec_draft_tokens, specdec_drafts, specdec_engine_up, specdec_free_pages,
  specdec_free_slots, specdec_latency_seconds, specdec_outputs, specdec_pages, specdec_prompt_tokens, specdec_queue_depth,
  specdec_requests_preparing, specdec_responses, specdec_slots, specdec_time_per_output_token_seconds, specdec_time_to_first_token_seconds]
presets: [data=default, data=gsm8k, data=humaneval, data=math500, data=mbpp, data=mt-bench, drafter=custom, drafter=dflash,
  drafter=dflash2, drafter=model, drafter=ngram, drafter=none, engine=default, experiment=docling-dflash, experiment=docling-dflash2,
  experiment=docling-quantize, experiment=objectives, quant=fp8, quant=mixed, quant=nvfp4, quant=search, target=base, target=granite-docling,
  target=smollm2]
request_fields:
  ChatBody: [chat_template_kwargs, frequency_penalty, ignore_eos, logit_bias, logprobs, max_completion_tokens, max_tokens,
    messages, metadata, min_p, modalities, model, n, parallel_tool_calls, prediction, presence_penalty, prompt_cache_key,
    prompt_cache_retention, repetition_penalty, response_format, return_meta_info, safety_identifier, seed, service_tier,
    stop, stop_token_ids, store, stream, stream_options, temperature, tool_choice, tools, top_k, top_logprobs, top_p, user]
  ImageUrl: [detail, url]
  Message: [annotations, content, name, reasoning_content, role, tool_calls]
  Part: [image_url, text, type]
  Prediction: [content, type]
  StreamOptions: [include_obfuscation, include_usage]
  TextBody: [best_of, echo, frequency_penalty, ignore_eos, logit_bias, logprobs, max_tokens, min_p, model, n, presence_penalty,
    prompt, repetition_penalty, return_meta_info, seed, stop, stop_token_ids, stream, stream_options, suffix, temperature,
    top_k, top_p, user]
routes: [GET /health, GET /metrics, GET /v1/models, 'GET /v1/models/{name:path}', POST /v1/chat/completions, POST /v1/completions]
