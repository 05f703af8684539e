"""What a scan of the data found, as it is saved with a run."""

from pydantic import BaseModel, ConfigDict

NO_STATED_LIMIT = 2**20
"""The longest context that seq=max tries, for a model whose config states none."""


class Lengths(BaseModel):
    """The rows' lengths in tokens, after truncation."""

    model_config = ConfigDict(frozen=True, extra="allow")

    median: int
    p95: int
    longest: int


class DataFacts(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")

    source: str | None = None
    """An absolute path or a hub id. None for data that was handed over in Python."""
    subset: str | None = None
    split: str | None = None
    split_read: str | None = None
    """The split that was taken, of a saved or a hub set."""
    files: tuple[str, ...] = ()
    """The files that were read, within the source's folder."""
    unread_files: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    """The columns that were read and are filled in some row, each as `part:column`."""
    unread_columns: tuple[str, ...] = ()
    rewritten: tuple[str, ...] = ()
    """The parts of conversations that the chat template would have left out, and that were written as text."""
    shape: str = "input_ids"
    rows: int
    is_sampled: bool = False
    """Only the start of a stream was read, so a later row may be longer."""
    judged_at: int | None = None
    """The length that a stream's rows are cut to, and that memory was judged at."""
    inputs: Lengths
    targets: Lengths | None = None
    tokens_per_row: float
    """The mean length, with targets and without padding."""
    padded_per_row: dict[int, float] = {}
    """The mean length of a row at each micro-batch, when a batch is padded to its longest."""
    truncated_rows: int = 0
    truncated_tokens: int = 0
    estimated_rows: int = 0
    """The rows so long that only their start was tokenized. The tokens that they lose are an estimate."""
    unlabelled_rows: int = 0
    """The rows left out because they are empty, have no answer, or lost all their labels to truncation."""
    unchosen_rows: int = 0
    """The rows left out by a column that `columns` names as split, keep or drop."""
    is_packed: bool = False
    unpacked_per_row: float | None = None
    """`tokens_per_row` before packing, which is what `rows` counts."""
    sequences: int = 1
    """The sequences in a row. Its length is that of all of them, each padded to the longest."""
    widest_sequence: int | None = None
    """Where a row's columns are padded apart, and its length is their sum: the longest of any column."""
    has_media: bool = False

    def padding_share(self, micro_batch: int) -> float:
        return max(1 - self.tokens_per_row / self.padded_per_row.get(micro_batch, self.tokens_per_row), 0)
