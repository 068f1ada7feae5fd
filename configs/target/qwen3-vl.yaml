# Qwen3-VL as a parser, with the prompt of Qwen's cookbook. A page stays below the 4,608 tokens that it allows.
defaults: [base, _self_]

path: Qwen/Qwen3-VL-8B-Instruct
page_edge: 2048
instruction: qwenvl markdown
