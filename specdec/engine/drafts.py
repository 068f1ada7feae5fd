"""What a step verifies beside its anchor."""

from typing import Literal, NamedTuple


class Draft(NamedTuple):
    kind: Literal["none", "chain", "tree"]
    nodes: int = 0  # of a tree, with the anchor

    def width(self, block_size: int) -> int:
        """The most tokens that the target reads in a row."""
        return {"none": 1, "chain": block_size, "tree": self.nodes}[self.kind]


NO_DRAFT, CHAIN = Draft("none"), Draft("chain")


def tree_of(nodes: int) -> Draft:
    return Draft("tree", nodes)
