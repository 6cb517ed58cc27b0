"""The standard recipes.

A recipe is a TOML file, or in Python a dict of the same content. A file may have a BOM or Windows line ends, and a
value any letter case. A misspelt key is an error that gives its place and the nearest right name.

- `extends`: a recipe's name, or a file beside this one. Without it, `float` is extended.
- `min_sqnr`: the floor in dB, for outputs that no task's metric judges.
- `by_task`: true, as in `int8`, holds each output to the metric of its task.
- `lossy`: true makes the verdict on a model that misses the usual limits "lossy", and not "failed". To leave out
  `step-back` sets it.
- `[judge]`: the metric for each glob of outputs, as in `"logits" = "logits:tolerance=0.02"`.
- `[passes]`: for each pass a table of options, true, or false to leave it out. `widen-float16`, `place` and `calibrate`
  run in every recipe that quantizes.
- `weights`, `activations`: a format.
- `[[rules]]`: formats for some operations.

A format is `"float"`, or a table of these keys. The backend supplies those that are left out. Any key but `observer`
pins the format.

- `bits`: from 2 to 16.
- `kind`: `int`, `e4m3`, `e5m2`, or a plugin's number format.
- `signed`, `symmetric`, `power_of_two`: true or false.
- `narrow`: true leaves the lowest code unused.
- `granularity`: `tensor`, `channel` or `block` for weights. For activations it is `tensor`, or `row` with dynamic
  ranges.
- `block`: the block size along the input channels. An embedding table has one scale for each row. A layer with fewer
  input channels than 16 and than one block, such as a depthwise Conv, has one for each channel.
- `rounding`: `half_even`, `half_up`, `half_down`, `half_away` or `half_toward_zero`. QuantizeLinear only rounds half to
  even, so another rounding holds in the simulation and in the stored weights, and the summary says so.
- `dynamic`: for activations, true takes ranges at run time and false from the samples.
- `observer`: how ranges are chosen, as `NAME[:key=value,…]`.
- `input_range`, `output_range`: for activations, `[low, high]` in place of an observer.
- `quantize`: false is the same as `"float"`.

A rule has `weights` or `activations`, and these keys. It applies to the operations that meet all its conditions.

- `name`: globs for the name of an operation or of its weight, since some exporters only number their nodes.
- `type`: operator types.
- `position`: `first` is a layer with no other before it, and `last` one with none after it.
- `optional`: true lets `name` or `type` match nothing, which is otherwise an error.
- `reason`: words for the summary.
"""

from pathlib import Path

from qcore.plugin.entries import RecipeEntry
from qcore.plugin.hookspecs import hookimpl


@hookimpl
def qcore_recipes() -> list[RecipeEntry]:
    return [RecipeEntry(path.stem, path) for path in Path(__file__).parent.glob("*.toml")]
