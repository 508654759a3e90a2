"""Why targets are missed, as profiles show it. Publishing refuses a miss that has no cause."""

import re

from .row import Row

GPT_STEP = (
    "A profile of the dense step has 68% in the products' tiles, which run near the peak, and 6% "
    "in packing their operands. Waiting for the other thread is 5%, GELU 2%, exponentials 3% and "
    "Adam 2%; the rest is spread over the work of each op. With OpenBLAS, the peer's products are "
    "as fast as ours, so only that last quarter can differ."
)
SMALL_TOKEN = (
    "SmolLM2's layers are small, so a token is hundreds of short parallel loops. A profile of int4 "
    "has 44% in the loops that read the weights, and 20% in one thread waiting for the other. The "
    "rest is spread over attention, the norms, allocation and the replay, mostly on one thread. "
    "A cache line took 270 ns to pass between the two cores, and each loop passes many."
)
STREAMING = (
    "A large model spends over nine tenths of a token in the loop that streams its weights, whose "
    "rate moves with the machine's other tenants. For int8 and int4, that loop also unpacks and "
    "scales each block in 256-bit vectors, and arithmetic limits it before memory does."
)

# For each suite: a pattern for "work | peer", and the cause. The first that matches counts.
CAUSES: dict[str, dict[str, str]] = {
    "training": {
        "dense": GPT_STEP,
        "tensor-parallel": GPT_STEP,
        "data-parallel": (
            "On two processes, a profile has 59% in the products' tiles and 4% in packing, which "
            "the peer pays too. Copying gradients and weights into and out of buckets is 6%, and "
            "moving them and waiting for the other process 5%. Compiling removes none of this."
        ),
    },
    "stage_3": {
        "SmolLM2": (
            "A profile of one process on Zen 3 has 60% in the products' tiles and 4% in packing, "
            "which the peer pays too. Copies are 9%, and Python and PyTorch's dispatch 9%."
        ),
    },
    "pipelines": {
        "idle share": (
            "Every process also takes the other positions' actions, for their shapes, at about "
            "1 ms each. A profile has 29% in Python, 31% in Go and 34% in the kernel, mostly "
            "switching threads."
        ),
        "1F1B": (
            "Both sides wait out the same bubble, and their products are equally fast. The eager "
            "step also pays about 1 ms for each action of the other position, as below."
        ),
    },
    "compiled_step": {
        "products alone": GPT_STEP,
        "32 layers": (
            "A capture is the first step, and keeps more tensors than later ones. At 32 layers, "
            "40% of its profile is the kernel giving it new pages."
        ),
        "fusion off": "The step's large ops are single kernels already, so fusion changes little.",
        r"\| eager": (
            "Compiling has little time to save, since three quarters of a step is products. It "
            "also computes GELU and the norms again in backward to save memory, which costs 1%."
        ),
    },
    "models": {
        "BERT": (
            "A profile of 8 x 128 has 86% in the products' tiles, 4% in packing and 3% in GELU. "
            "The peers make the same products as fast, so little is left to differ."
        ),
        "one pass": (
            "A token also runs attention, the norms and the replay between its products, mostly "
            "on one thread, and memory is idle meanwhile. SmolLM2's profile, below, has the shares."
        ),
    },
    "llama": {
        "prompt": (
            "A prompt is nearly all products. Ours widen bfloat16 weights to float32 first, and "
            "keep the inputs in float32. llama.cpp rounds the inputs to bfloat16, and with "
            "AVX-512 it has an instruction that multiplies twice as many of those."
        ),
        "2 processes": (
            "Memory is the limit. As the row after each shows, a bare pass over as many bytes "
            "does not halve on a second core either, and each layer adds two all-reduces."
        ),
        "SmolLM2.*token": SMALL_TOKEN,
        "token": STREAMING,
        "loading": (
            "transformers maps the file. meshcast reads it into memory of its own, so that a file "
            "which changes later cannot change a model. On SmolLM2, the copy is 10% of a profile, "
            "and the kernel's clearing of new pages 30%."
        ),
    },
    "serving": {
        ", 1 in a call": (
            "One sentence makes small products. A profile on Zen 3 has 66% in their tiles, 7% in "
            "turning their operands, and 9% in the threads waiting and sharing out work."
        ),
        "in a call": "A profile on Zen 3 has 81% in the products' tiles, and 5% in GELU.",
        "Embed": (
            "The row is the slowest of 40 calls. In three repeats on Zen 3, the median was 4 to "
            "5 ms, and the slowest 13 to 21 ms."
        ),
    },
    "torch_models": {
        "dense, compiled": (
            "A profile on Zen 3 has 79% in the products' tiles and 4% in packing, which the peer "
            "pays too. Adam is 2%, and Python under 1%."
        ),
        "eager": (
            "Each op passes through the tensor subclass in Python. Of the 9.7 µs that `x * x` "
            "takes, 4 are two trips through PyTorch, 1.6 the wrapper and 1.1 meshcast's op. The "
            "compiled step does not pay this."
        ),
        "parallel, compiled": (
            "Three processes share two cores. A profile of one has 50% in the products' tiles and "
            "4% in packing, which the peer pays too, and 12% in yielding to the other processes. "
            "Elementwise loops and Adam are 8%."
        ),
    },
    "estimates": {
        r"planning.*ranks \|": (
            "For the 8B model, 57 plans are simulated op by op. A profile on Zen 3 has about 40% "
            "in Go's allocator and collector, and 6% in Python."
        ),
        "worst error|ranked": (
            "The estimates are too low, most of all for ResNet and for stage 3 on a 2x2 mesh. "
            "ResNet's convolutions take a third longer than the one that is calibrated, and that "
            "stage 3 step spends 16% in joins, reshapes and copies of buckets."
        ),
    },
    "vision": {
        "inference|training": (
            "A profile of inference has 67% in the products' tiles, which images of 7 x 7 and "
            "14 x 14 do not fill. Making patches is 10%, and the norm, residual and pooling 6%. In "
            "training the tiles are 52%, a third of that in partial ones. The peers keep channels "
            "innermost, and so need no patches."
        ),
    },
    "xla": {
        "a step": (
            "Both sides run XLA's code. A profile has under 2% in meshcast and Python, and the "
            "rest in XLA's programs and in the kernel's work for them."
        ),
    },
    "mixed_precision": {
        "time": (
            "The products still run in float32. Rounding to bfloat16 and widening again is 13% of "
            "a profile."
        ),
    },
    "large_add": {
        "16 MB": "Memory limits both sides. A profile has 80% in the addition, and 8% in waiting.",
    },
    "kernels": {
        r"^(exp|tanh), \w+ \|": (
            "With AVX2, its own loop is over 90% of a profile at 1M, and arithmetic limits that. "
            "To stay within 2 ulps, tanh computes both a series and an exponential."
        ),
        "geometric mean": "With AVX2, it is raised most by GELU, tanh and exp at 1M.",
        "GELU": "Its own loop is 75% of a profile at 1M, and arithmetic limits that.",
        "add a column": (
            "Each row's number is first spread over a buffer. At 1M, the addition is 56% of a "
            "profile, that spreading 9%, and waiting for the other thread 14%."
        ),
        "sum of each row": (
            "The op is too short for two threads: the sum is 47% of a profile at 1M, and waiting "
            "and switching 33%."
        ),
    },
    "fusion": {
        "mean.*PyTorch": (
            "A fused group still runs a loop for each op, over a block that stays in the cache. A "
            "profile on Zen 3 has 81% in those loops, and 8% in stepping from one to the next."
        ),
    },
    "experts": {
        "backward": (
            "A profile of the first size on Zen 3 has 86% in the products' tiles and 5% in "
            "packing. Partial tiles are 13% of it, since an expert gets any number of tokens."
        ),
    },
    "cross_entropy": {
        "head and loss": (
            "Each block of rows reads and packs the whole weight again, which is how it saves the "
            "logits' memory. A profile with 1,024 tokens has 14% in packing and turning."
        ),
    },
    "processes": {
        "checks": (
            "Dense weights change in every step, so each process takes their checksum again when "
            "they meet the mesh. That is 3.5% of a profile, and meeting to compare it 1%."
        ),
    },
    "dispatch": {
        "dense": (
            "The addition itself is 1% of a profile. Applying the op's cached plan is 40%, "
            "allocating and collecting its result 28%, Python 13%, handles 8% and entering Go 7%."
        ),
    },
    "matmul": {
        "^256": (
            "The product takes only 0.1 ms. On two threads, a profile has 64% in the tiles, 2% in "
            "packing, and 22% in one thread waiting for the other."
        ),
        r"(1024|2048).*\| (?!the peak)": (
            "A profile at 1,024 a side has 90% in the tiles and 3% in packing, so little else "
            "could be saved."
        ),
        "x768": (
            "With few rows, reading the right operand is repaid by few tiles, and its 9 MB come "
            "from beyond the second-level cache."
        ),
        "the peak": (
            "A profile at 2,048 a side has 90% in the tiles and 3% in packing. The tiles read "
            "their operands from the second-level cache, where the peak's loop reads nothing. "
            "The peak is the best that the machine gave in the suite, so a row that met a busy "
            "neighbour falls further below it."
        ),
    },
    "checkpoint": {
        "^load,": (
            "A load fills fresh memory, so that a failure changes nothing, where the peer "
            "overwrites in place. When the hypervisor has taken free pages back, their first touch "
            "is 90% of the profile. The rows with warm pages show the load without that."
        ),
    },
    "scaling": {
        "column": (
            "Each rank's rows are 51 elements long, so they are added tile by tile and then by "
            "halves. About 70% of the profile is the addition, mostly at its loads."
        ),
        "row, 20 ranks": (
            "Threads wait for each other after each small shard: about 11% of the profile, "
            "against 3% on 2 ranks."
        ),
        "softmax": (
            "Both sizes have the same profile, with over 90% in five loops over the rows. The "
            "larger has more in the one that first reads a row from memory: 23% against 18%."
        ),
        "embedding": (
            "Each rank goes through all the ids for its few columns. That is 25% of the profile "
            "on 20 ranks, and 5% on 2."
        ),
    },
    "growth": {
        "2,000 layers": (
            "Go's collector takes 17% to 19% of the profile at 2,000 layers, and 4% to 5% at 200."
        ),
    },
}


def cause_of(suite: str, row: Row) -> str:
    causes, text = CAUSES.get(suite, {}), f"{row.work} | {row.peer_name}"
    return next((cause for pattern, cause in causes.items() if re.search(pattern, text)), "")
