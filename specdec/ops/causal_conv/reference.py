import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.ops.batch import Batch, lineage
from specdec.ops.precision import widen


def causal_conv(x: Tensor, weight: Tensor, history: Tensor, batch: Batch) -> Tensor:
    """SiLU of a depthwise causal convolution over rows of any lengths. x and the result: [N, C].

    weight: [C, taps], the last tap being the token's own. history: [slots, size, C], contiguous and in the type
    of x, holds the input at index i of a sequence in place i % size. A row reads the taps - 1 inputs before
    `batch.starts` from it, with zeros before index 0, and writes its own last `size`. A row of at most
    size - (taps - 1) tokens can therefore be continued from any of them. In a tree, a node follows its ancestors.
    """
    size, reach = history.shape[1], weight.shape[1] - 1
    rows = torch.repeat_interleave(batch.offsets.diff(), output_size=len(x))
    steps = torch.arange(len(x), device=x.device) - batch.offsets[rows]

    # Each row is laid out behind its own history, so that one pass over all of them crosses no border.
    before = batch.starts[:, None] + torch.arange(-reach, 0, device=x.device)
    past = history[batch.slots[:, None], before % size].masked_fill(before[..., None] < 0, 0)
    places = torch.arange(len(x), device=x.device) + reach * rows
    line = x.new_empty(len(x) + reach * len(before), x.shape[1])
    line[places + reach] = x
    line[batch.offsets[:-1, None] + torch.arange(reach * len(before), device=x.device).view_as(before)] = past
    line, taps = widen(line), widen(weight).T.contiguous()
    if batch.ancestors is None:
        out = line[reach:] * taps[reach]
        for tap in range(reach):
            out.addcmul_(line[tap : tap - reach], taps[tap])
        out = out[places]
    else:
        nodes = torch.arange(batch.width, device=x.device)
        parents = torch.where(lineage(batch.ancestors).tril(-1), nodes, -1).amax(dim=2)
        out, source = line[places + reach] * taps[reach], steps
        for tap in reversed(range(reach)):
            source = torch.where(source > 0, parents[rows, source.clamp(min=0)], source - 1)
            out.addcmul_(line[places + reach - steps + source], taps[tap])

    recent = steps >= batch.offsets.diff()[rows] - size
    history[batch.slots[rows][recent], (batch.starts[rows] + steps)[recent] % size] = x[recent]
    return F.silu(out).to(x.dtype)
