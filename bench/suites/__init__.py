"""Each suite has ``rows()``, and a docstring that gives its table a title and a method."""

from ..processor import has_avx512

CAPPED = "@avx2"
# Where there is AVX-512, these run a second time with every side held to AVX2.
ALSO_CAPPED = {"training", "models", "llama", "matmul", "kernels"}
# These measure memory, or work that a program does once, so the allocator is left as it is.
UNTUNED = {"meta", "checkpoint", "processes", "footprint", "soak"}

# In the order of the report.
_MODULES = [
    "training",
    "stage_3",
    "pipelines",
    "compiled_step",
    "xla",
    "meta",
    "models",
    "llama",
    "serving",
    "tokenizer",
    "torch_models",
    "estimates",
    "vision",
    "mixed_precision",
    "dispatch",
    "paddle_peer",
    "matmul",
    "large_add",
    "kernels",
    "fusion",
    "cross_entropy",
    "experts",
    "tensor_fusion",
    "long_sequences",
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
SUITES = [
    name + suffix
    for name in _MODULES
    for suffix in ["", *[CAPPED] * (name in ALSO_CAPPED and has_avx512())]
]
