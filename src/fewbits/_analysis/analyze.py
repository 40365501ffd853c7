"""`analyze`: settle the arguments, then look at a checkpoint or at a live model."""

from collections.abc import Callable, Iterable
from typing import Any

from fewbits._analysis.axes import input_axes
from fewbits._analysis.selection import Globs, as_globs, select
from fewbits._analysis.weights import Options, measure_weights
from fewbits._arrays import is_module
from fewbits._formats import Scheme, as_scheme
from fewbits._ops.options import checked_seed
from fewbits._report import Report
from fewbits._sources import open_source

#: From 4.25 to 8.25 bits a value.
DEFAULT_SCHEMES = ("mxfp4", "mxfp4:scale=search", "nvfp4", "int4", "mxfp6_e2m3", "mxfp8_e4m3")


def analyze(
    source: Any,
    schemes: str | Scheme | Iterable[str | Scheme] | None = None,
    *,
    inputs: Any = None,
    include: Globs = None,
    exclude: Globs = None,
    seed: int = 0,
    axis: int | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Report:
    """Measure each scheme on every floating tensor of two or more dimensions, reading one tensor at a time.

    Args:
        source: a safetensors, .npy or .npz file, a folder, a hub id (`name@revision` too), a mapping of arrays, or a
            torch model.
        schemes: by default, six from 4.25 to 8.25 bits a value.
        inputs: for a model, batches on which to measure each layer's output too, as for `diff`.
        include, exclude: globs on whole tensor names, or for a model on module names as well.
        seed: for stochastic schemes. Each tensor gets its own noise, from the seed and its name.
        axis: the axis to block along in every weight. By default, each one's input dimension.
        progress: called with the number of stored values done, and the number in all.
    """
    globs = as_globs(include, "include"), as_globs(exclude, "exclude")
    options = Options(_distinct(schemes), *globs, checked_seed(seed), axis, progress or (lambda done, total: None))
    if is_module(source):
        from fewbits._analysis.live_analyze import analyze_model

        return analyze_model(source, inputs, options)
    if inputs is not None:
        raise TypeError(f"inputs need a torch model to run them, not {type(source).__name__}")
    checkpoint = open_source(source)
    tensors, skipped = select(checkpoint, *globs, {})
    chosen = list(zip(tensors, input_axes(checkpoint, tensors, axis), strict=True))
    return measure_weights(checkpoint, chosen, skipped, options, {})


def _distinct(schemes: str | Scheme | Iterable[str | Scheme] | None) -> list[Scheme]:
    listed = DEFAULT_SCHEMES if schemes is None else [schemes] if isinstance(schemes, str | Scheme) else schemes
    distinct = list(dict.fromkeys(map(as_scheme, listed)))
    if not distinct:
        raise ValueError("the list of schemes is empty; name some, or pass None for the usual ones")
    return distinct
