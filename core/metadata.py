"""The keys that a learner puts in the metadata of its weights."""

RUN_SPEC = "headrace.run"
FINISHED = "headrace.finished"
