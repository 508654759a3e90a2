"""Each suite has ``rows()``, and a docstring that gives its table a title and a method."""

# In the order of the report.
SUITES = [
    "training",
    "compiled_step",
    "xla",
    "meta",
    "models",
    "llama",
    "dispatch",
    "paddle_peer",
    "matmul",
    "large_add",
    "kernels",
    "fusion",
    "cross_entropy",
    "tensor_fusion",
    "all_reduce",
    "processes",
    "checkpoint",
    "tracing",
    "interrupts",
    "footprint",
    "scaling",
    "growth",
    "soak",
]
