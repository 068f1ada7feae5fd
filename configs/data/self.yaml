# Prompts that the target writes itself.
defaults: [default, _self_]

self_made: true
