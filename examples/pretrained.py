"""What the examples with pretrained models share: the options, and loading a model onto a mesh."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any, TypeVar

import meshcast as mc
from meshcast import dist
from meshcast.models import GPT2, Bert, Llama

try:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer
except ImportError as error:
    sys.exit(f'{error.name} is missing; in the clone, run: pip install ".[models]"')

Model = TypeVar("Model", Bert, GPT2, Llama)


def ranks(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parser_for(description: str, model: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--model", default=model, help=f"a name or a folder (default: {model})")
    parser.add_argument("--mesh", type=ranks, help="how many ranks share each layer")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    return parser


def file_of(name: str, file: str) -> Path:
    path = Path(name, file) if Path(name).is_dir() else Path(hf_hub_download(name, file))
    if not path.exists():
        sys.exit(f"{path} is missing")
    return path


def load(kind: type[Model], args: argparse.Namespace) -> tuple[Model, Any]:
    """Returns the model, on the mesh if there is one, and its tokenizer."""
    mesh = dist.ProcessMesh(list(range(args.mesh)), ["tp"]) if args.mesh else None
    dtype = getattr(mc, args.dtype)
    model = kind.from_pretrained(args.model, dtype=dtype, mesh=mesh, quantize=args.quantize)
    path = file_of(args.model, "tokenizer.json")
    # Some files ask for these, which would hide padding among the ids, or cut a text in silence.
    settings = json.loads(path.read_bytes()) | {"padding": None, "truncation": None}
    tokenizer: Any = Tokenizer.from_str(json.dumps(settings))
    # From version 1 of the library, only a compiled tokenizer encodes and decodes.
    return model, tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def say(text: str, end: str = "\n") -> None:
    if dist.process_index() == 0:
        print(text, end=end, flush=True)
