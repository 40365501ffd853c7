"""What an export's passes over the weights will take, judged before any weight is read."""

from importlib.util import find_spec

from fewbits._analysis import duration
from fewbits._export.assignment import candidates
from fewbits._export.drafts import Drafter
from fewbits._export.wanted import Budget, Size, Wanted
from fewbits._formats import FloatType, Scheme, as_scheme
from fewbits._planning import Plan
from fewbits._progress import Stage, announce, expect
from fewbits._words import count_in_words

#: Importing transformers, and building the model without its weights.
_LOADING_SECONDS, _LOADING_MEMORY = 5, 400e6


def expect_export(drafter: Drafter, wanted: Wanted, *, calibrates: bool) -> float:
    """Returns the bytes that the export will have, roughly. A calibration announces itself, once it has its text."""
    source, target, options = drafter.source, drafter.target, drafter.options
    tensors = candidates(source, target, options.include, options.exclude, with_ends=isinstance(wanted, Size))
    values, (scheme, bits) = duration.values_in(tensors), _typical(wanted, drafter)
    nbytes = source.nbytes - sum(tensor.nbytes for tensor in tensors) + values * bits / 8
    if isinstance(wanted, Size) and isinstance(wanted.limit, int):
        nbytes = min(wanted.limit, source.nbytes)
    reading, is_loaded = duration.seconds_to_read(source.nbytes), target.is_folder and bool(find_spec("transformers"))
    rounding = 0 if calibrates else duration.seconds_to_round(values, [scheme])
    seconds = {
        Stage.SCAN: reading,
        Stage.WRITE: rounding + duration.seconds_to_write(nbytes),
        Stage.VERIFY: reading,
        Stage.LOAD: _LOADING_SECONDS * (is_loaded and not calibrates),
    }
    if isinstance(wanted, Budget):
        seconds[Stage.MEASURE] = reading + duration.seconds_to_round(values, options.schemes)
    elif isinstance(wanted, Size) and not calibrates:
        seconds[Stage.MEASURE] = rounding / 2  # Every type, but on a sample of the rows.
    if calibrates:
        expect(seconds)
    else:
        memory = duration.streaming_memory() + _LOADING_MEMORY * is_loaded
        announce(f"Quantizing {count_in_words(values)} values", seconds, memory, nbytes)
    return nbytes


def _typical(wanted: Wanted, drafter: Drafter) -> tuple[Scheme, float]:
    """A scheme that takes about as long as those that will be used, and their bits a value."""
    if isinstance(wanted, Plan) and (schemes := [as_scheme(each) for each in wanted.schemes.values() if each]):
        return schemes[len(schemes) // 2], wanted.bits or sum(each.format.bits for each in schemes) / len(schemes)
    if isinstance(wanted, Scheme):
        return wanted, wanted.format.bits
    if isinstance(wanted, FloatType):
        return Scheme("int8"), wanted.bits
    if isinstance(wanted, Size) and isinstance(wanted.limit, str):  # A preset, such as q4_k_m.
        return (scheme := Scheme(wanted.limit.rpartition("_")[0])), scheme.format.bits + 0.4
    searched = Scheme("q4_k" if isinstance(wanted, Size) and not drafter.target.is_folder else "nvfp4:scale=search")
    return searched, wanted.bits if isinstance(wanted, Budget) else searched.format.bits
