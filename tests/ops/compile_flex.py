"""Compiles training's FlexAttention, forward and backward, for each `card,head size` that is named.

Inductor lowers the graphs of tensors on the meta device, as far as the source of their kernel.
"""

import sys
from contextlib import suppress

import torch
import torch._inductor.graph
import triton
from ops.cards import CARDS
from ops.compiling import report
from torch._dynamo.backends.common import aot_autograd
from torch._guards import detect_fake_mode
from torch._inductor.choices import InductorChoices
from torch._inductor.codegen.common import register_backend_for_device
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.select_algorithm import TritonTemplate
from torch._inductor.template_heuristics.triton import CUDAConfigHeuristic
from torch._inductor.virtualized import V
from torch.nn.attention import flex_attention as flex
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from specdec.drafters.dflash.attention import flex_options, tiled_mask

GENERATE = TritonTemplate.generate_and_load


class Done(BaseException):
    """Inductor would wrap an Exception."""


def take_meta_for(card):
    def compile_and_stop(template, *args, **kwargs):
        tuner = getattr(GENERATE(template, *args, **kwargs).mod, f"triton_{template.name}")
        signature, config = tuner.triton_meta["signature"], tuner.configs[0]
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(signature))}  # or nothing is pipelined
        options = {"num_warps": config.num_warps, "num_stages": config.num_stages, "enable_fp_fusion": True}
        report(
            triton.compile(ASTSource(tuner.fn, signature, {}, aligned), GPUTarget("cuda", card.capability, 32), options)
        )
        raise Done

    TritonTemplate.generate_and_load = compile_and_stop
    torch.cuda.get_device_capability = lambda *_: divmod(card.capability, 10)
    DeviceProperties.create = lambda device: DeviceProperties("cuda", 0, card.processors, card.capability)
    InductorChoices.get_config_heuristics = lambda *_: CUDAConfigHeuristic()
    register_backend_for_device("meta", TritonScheduling, PythonWrapperCodegen)
    flex._validate_device = lambda *_: None
    torch._inductor.graph.fallback_node_due_to_unsupported_type = lambda *_, **__: False
    torch.utils._triton.triton_hash_with_backend = str
    torch._inductor.config.split_reductions = False
    torch._functorch.config.force_non_lazy_backward_lowering = True


def lower(graph, inputs):
    mode = detect_fake_mode(inputs)
    lowering = torch._inductor.graph.GraphLowering(graph, example_inputs=inputs, shape_env=mode.shape_env)
    with V.set_fake_mode(mode), V.set_graph_handler(lowering):
        lowering.run(*inputs)


def lower_and_go_on(graph, inputs):
    with suppress(Done):
        lower(graph, inputs)
    return graph.forward


def main(card, dim, dtype=torch.bfloat16):
    take_meta_for(card)
    with torch.device("meta"):
        mask = tiled_mask(torch.empty(4, 1024, dtype=torch.int32), 2048)
        sizes = (16, 1024), (4, 2048), (4, 2048)
        q, k, v = (torch.empty(1, *size, dim, dtype=dtype, requires_grad=True) for size in sizes)
    backend = aot_autograd(fw_compiler=lower_and_go_on, bw_compiler=lower, decompositions=select_decomp_table())
    options = flex_options(dim, dtype.itemsize, card.shared_bytes)
    with suppress(Done):
        attend = torch.compile(flex.flex_attention, backend=backend, dynamic=False)
        attend(q, k, v, block_mask=mask, enable_gqa=True, kernel_options=options)
    torch.compiler.reset()


if __name__ == "__main__":
    for case in sys.argv[1:]:
        capability, dim = map(int, case.split(","))
        main(CARDS[capability], dim)
