import pytest
import torch
from ops.cases import among_nans, assert_close, on_gpu
from ops.delta_cases import rows_batch

from specdec.ops.causal_conv import kernel, reference


@pytest.mark.parametrize(
    ("channels", "taps", "window", "counts", "dtype"),
    [
        (5, 4, 1, [1, 1, 1], torch.float32),
        (5, 4, 1, [16, 2, 7], torch.float32),
        (130, 4, 16, [16, 16, 16], torch.float16),
        (24, 4, 16, [2, 50, 19], torch.float32),
        (24, 4, 16, [0, 0, 19], torch.float32),
        (24, 2, 32, [32, 1, 40], torch.float32),
        on_gpu(8192, 4, 16, [700, 16, 3], torch.bfloat16),
    ],
)
def test_kernel_matches_the_reference(channels, taps, window, counts, dtype, device):
    x = among_nans(torch.randn(sum(counts), channels, dtype=dtype, device=device))
    weight = torch.randn(channels, taps, dtype=dtype, device=device)
    history = torch.randn(4, taps - 1 + window, channels, dtype=dtype, device=device)
    history[2], history[0, 1:] = torch.nan, torch.nan
    batch, expected_history = rows_batch([2, 0, 3], [0, 1, 75], counts, device), history.clone()
    assert_close(
        kernel.causal_conv(x, weight, history, batch), reference.causal_conv(x, weight, expected_history, batch)
    )
    torch.testing.assert_close(history, expected_history, atol=0, rtol=0, equal_nan=True)
