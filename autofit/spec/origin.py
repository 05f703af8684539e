"""The training config that a run began from. Its text is not kept, because it may hold tokens and keys."""

from pydantic import BaseModel, ConfigDict


class Origin(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")

    path: str
    """The file's absolute path."""
    format: str
    """axolotl, llama-factory, trl or json, as `autofit export` names them."""
    sha256: str = ""
    working_folder: str = ""
    """What the file's own relative paths start from."""
    supports_bf16: bool = True
    """Whether the device does, which decides what `bf16: auto` means."""
    limits: dict[str, tuple[bool | int | str, ...]] = {}
    """The knob values that a remedy must keep to, so that the file can say it."""
    stand_ins: dict[str, tuple[bool | int | str, bool | int | str]] = {}
    """Each knob's value in the file, and the one measured in its place. An export keeps the file's."""
    notes: tuple[str, ...] = ()
    typed: tuple[str, ...] = ()
    """The names of the keys that were given beside the file."""
    uncarried: tuple[str, ...] = ()
    """The file's keys that may change learning, and that only an export keeps."""
    needs_rows: bool = False
    """Whether the data that the search read, if any, only stood in for the rows that the file trains on."""
