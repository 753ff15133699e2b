"""What a model is told, word for word, so that a change to it fails a test."""

REPEAT = "Note: this repeats an earlier call, which was not run again. This answer is that call's."
CUT_OFF = (
    "The arguments of this call were cut off or were not valid JSON, so nothing ran. Make the call"
    " again with its arguments in full."
)
