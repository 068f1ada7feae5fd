"""The cards that we support, and how to make the launch code take one of them for the device at hand."""

import sys
from importlib import import_module

from specdec.ops.card import Card
from specdec.ops.table import load_ops

CARDS = {
    80: Card(80, 163 * 1024, 108),  # A100
    86: Card(86, 99 * 1024, 72),  # A10
    89: Card(89, 99 * 1024, 58),  # L4
    90: Card(90, 227 * 1024, 132),  # H100
    100: Card(100, 227 * 1024, 148),  # B200
    120: Card(120, 99 * 1024, 170),  # RTX 5090
}


def pretend(card, replace=setattr):
    """A test gives `monkeypatch.setattr` for `replace`."""
    load_ops("cuda")
    import_module("specdec.drafters.dflash.attention")
    for name, module in list(sys.modules.items()):
        if name.startswith("specdec.") and hasattr(module, "card_of"):
            replace(module, "card_of", lambda device: card)
