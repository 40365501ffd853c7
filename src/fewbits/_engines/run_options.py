"""What a model is opened for, whichever engine runs it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from fewbits._progress import Stage
from fewbits._text.names import GivenText, names_in
from fewbits._text.sources import Text, check_counts, read_text


class OwnText(NamedTuple):
    """Stands for `--text auto`: the model is to write the samples."""

    samples: int
    seq_len: int
    label: str = "the model's own text"

    @property
    def public_label(self) -> str:
        return self.label


class RunOptions(NamedTuple):
    """What the model is opened for."""

    progress: Callable[[int, int], object]
    seed: int = 0
    device: str | None = None
    #: Those that run the model, apart from writing its own text.
    stages: tuple[Stage, ...] = ()
    #: Calibration's sweeps, for the time that it takes.
    sweeps: int = 1
    #: The quantized models that are calibrated together.
    rungs: int = 1
    #: The most samples that any stage but the score runs on.
    most_observed: int | None = None
    #: Samples for the model to write, beside any from a file. By default, as many as `OwnText` asks for.
    own_samples: int | None = None
    #: The schemes whose KL is predicted for each weight.
    schemes: int = 1
    #: The text on which a calibrated model is scored, in place of held-back samples.
    evaluation: Text | None = None
    #: The files that are scored against this one, for the time that it takes.
    scored_files: int = 1
    #: Whether a GGUF's text is cut into the chunks that llama-perplexity makes of it.
    cuts_as_llama_perplexity: bool = False
    #: Where activations spill, what else will be written there, and where the model's own text is kept.
    spill: Path | None = None
    more_disk: float = 0
    #: From the tokens of the files: the bytes that an earlier run has already written of all that.
    resumed_bytes: Callable[[Any], int] = lambda tokens: 0
    own_text_folder: Callable[[], Path] | None = None

    @property
    def calibrates(self) -> bool:
        return Stage.CALIBRATE in self.stages


def text_named(text: GivenText | None, samples: int, seq_len: int) -> Text | OwnText | None:
    if text is None:
        return None
    names = names_in(text)
    if "auto" not in names:
        return read_text(text, samples, seq_len)
    if set(names) != {"auto"}:
        raise ValueError(
            "--text auto cannot be given with another text. In quantize, --effort max adds the model's own to a file."
        )
    check_counts(samples, seq_len)
    return OwnText(samples, seq_len)
