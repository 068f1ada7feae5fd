"""Decodes the same requests in different ways, and compares their logits bit for bit."""

from dataclasses import replace

import torch
from tiny import BranchingDrafter, ScriptedDrafter

from specdec import Engine
from specdec.engine.settings import EngineSettings


def decode(target, drafter, prompts, params, **settings):
    """The outputs, and for each the logits [tokens, V] that its tokens were picked from."""
    usual = {"exact": True, "graphs": False, "overlap": False, "max_batch": 1}
    engine = Engine(target, drafter, EngineSettings(**usual | settings))
    outputs = [engine.add(prompt, own, logprobs=0) for prompt, own in zip(prompts, params, strict=True)]
    accept, found = engine._runner.accept, [[] for _ in outputs]

    def watched(slots, tokens, logits, picked, mode):  # with logprobs, a tree's logits come as its path's
        result = accept(slots, tokens, logits, picked, mode)
        running = {o.slot: own for o, own in zip(outputs, found) if o.finish_reason is None}
        for slot, rows, kept in zip(slots.tolist(), logits.unflatten(0, tokens.shape), result[:, 0].tolist()):
            running[slot].append(rows[:kept])
        return result

    engine._runner.accept = watched
    while engine.busy:
        engine.step()
    return outputs, [torch.cat(own) for own in found]


class Baseline:
    """Plain decoding of one request at a time, each prompt in one chunk. Its methods count the logits that differ."""

    def __init__(self, target, prompts, params, **settings):
        self.target, self.prompts, self.params = target, prompts, params
        self.settings = {"max_len": max(map(len, prompts)) + max(own.max_tokens for own in params)} | settings
        self.outputs, self.logits = decode(target, None, prompts, params, **self.settings)
        assert all(own.isfinite().all() for own in self.logits)

    def differences(self, drafter=None, skipped=0, **settings):
        """The first `skipped` tokens of each output become part of its prompt."""
        prompts = [output.prompt_token_ids + output.token_ids[:skipped] for output in self.outputs]
        params = [replace(own, max_tokens=own.max_tokens - skipped) for own in self.params]
        outputs, logits = decode(self.target, drafter, prompts, params, **self.settings | settings)
        assert drafter is None or any(length > 1 for output in outputs for length in output.step_lengths)
        return sum(int((ours != theirs[skipped:]).sum()) for ours, theirs in zip(logits, self.logits, strict=True))

    def in_chains(self, schedule, width, **settings):
        return self.differences(ScriptedDrafter(self.outputs, schedule, width), **settings)

    def in_trees(self, depth, nodes, **settings):
        return self.differences(BranchingDrafter(self.outputs, depth), draft="tree", tree_nodes=nodes, **settings)
