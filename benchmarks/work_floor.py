"""The least matrix work that a step's gradient needs, by arithmetic from its rows and a Llama-like configuration.

It owes nothing to autofit. It counts the products of linear maps, at two operations for a multiplication and an
addition, and leaves out attention's own products, as op_counts.py does.
- Tokens with the same beginning are one token. There is no padding, and nothing is computed again.
- A frozen weight gets no gradient, and nothing below the lowest weight that trains has a backward pass.
- The head, and all of the last layer but its keys and values, take only the tokens that a label reads.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

IGNORED = -100


class Tokens(NamedTuple):
    real: int
    distinct: int
    read: int
    """The distinct tokens whose successor has a label in some row."""


def count_tokens(rows: Iterable[dict[str, list[int]]]) -> Tokens:
    """Walk each row down a trie, in which a node is its parent and its token."""
    nodes: dict[tuple[int | None, int], int] = {}
    read, real = set(), 0
    for row in rows:
        node = None
        for token, label in zip(row["input_ids"], row["labels"], strict=True):
            if label != IGNORED and node is not None:
                read.add(node)
            node = nodes.setdefault((node, token), len(nodes))
            real += 1
    return Tokens(real, len(nodes), len(read))


@dataclass(frozen=True, kw_only=True)
class Floor:
    config: Any
    outputs: int
    """The head's: the vocabulary, or the classes."""
    rank: int | None
    """The adapters' rank, on every linear map of a layer. None if every weight trains, the embedding included."""
    trained_layers: int
    """Counted from the top."""
    head_trains: bool

    def of_a_gradient(self, tokens: Tokens) -> int:
        layers = self.config.num_hidden_layers
        lowest = layers - self.trained_layers
        head = self.config.hidden_size * self.outputs
        products = tokens.read * head * (3 if self.head_trains else 2)
        for layer in range(layers):
            for name, (inputs, outputs) in self._maps().items():
                if layer < lowest:
                    each = inputs * outputs
                else:
                    is_first = layer == lowest and name in ("query", "key", "value")
                    each = self._trained(inputs, outputs, is_first)
                products += each * self._tokens_through(layer, name, tokens)
        return 2 * products

    def of_a_reference(self, tokens: Tokens) -> int:
        """Return the work of one forward pass without adapters."""
        products = tokens.read * self.config.hidden_size * self.outputs
        for layer in range(self.config.num_hidden_layers):
            for name, (inputs, outputs) in self._maps().items():
                products += inputs * outputs * self._tokens_through(layer, name, tokens)
        return 2 * products

    def _trained(self, inputs: int, outputs: int, is_first: bool) -> int:
        if self.rank is None:
            return 3 * inputs * outputs
        passes = 1 if is_first else 2  # No adapter lies below the first maps, so their input needs no gradient.
        return passes * inputs * outputs + (passes + 1) * inputs * self.rank + 3 * self.rank * outputs

    def _tokens_through(self, layer: int, name: str, tokens: Tokens) -> int:
        if layer == self.config.num_hidden_layers - 1 and name not in ("key", "value"):
            return tokens.read
        return tokens.distinct

    def _maps(self) -> dict[str, tuple[int, int]]:
        config = self.config
        width, inner = config.hidden_size, config.intermediate_size
        head = getattr(config, "head_dim", None) or width // config.num_attention_heads
        queries, keys = head * config.num_attention_heads, head * config.num_key_value_heads
        return {
            "query": (width, queries),
            "key": (width, keys),
            "value": (width, keys),
            "output": (queries, width),
            "gate": (width, inner),
            "up": (width, inner),
            "down": (inner, width),
        }
