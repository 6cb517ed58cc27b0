"""The pass runs before those that correct biases or tune further, so that they see its codes."""

import qcore


@qcore.hookimpl
def qcore_passes() -> list[qcore.PassEntry]:
    later = ["bias-correction", "gptq", "blocktune"]
    return [qcore.PassEntry("round-by-output", "qcore_round.rounding:RoundByOutput", stage="tune", before=later)]
