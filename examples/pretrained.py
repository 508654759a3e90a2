"""What embed.py and generate.py share: the options, and loading a model onto a mesh."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any, TypeVar

from meshcast import dist
from meshcast.models import GPT2, Bert

try:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer
except ImportError as error:
    sys.exit(f'{error.name} is missing; in the clone, run: pip install ".[models]"')

Model = TypeVar("Model", Bert, GPT2)


def ranks(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parser_for(description: str, model: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--model", default=model, help=f"a name or a folder (default: {model})")
    parser.add_argument("--mesh", type=ranks, help="how many ranks share each layer")
    return parser


def load(kind: type[Model], args: argparse.Namespace) -> tuple[Model, Any]:
    """Returns the model, on the mesh if there is one, and its tokenizer."""
    model = kind.from_pretrained(args.model)
    if args.mesh:
        mesh = dist.ProcessMesh(list(range(args.mesh)), ["tp"])
        dist.parallelize(model, mesh, model.tensor_parallel_plan())
    path = Path(args.model, "tokenizer.json")
    if not path.parent.is_dir():
        path = Path(hf_hub_download(args.model, path.name))
    if not path.exists():
        sys.exit(f"{path} is missing")
    # Some files ask for these, which would hide padding among the ids, or cut a text in silence.
    settings = json.loads(path.read_bytes()) | {"padding": None, "truncation": None}
    return model, Tokenizer.from_str(json.dumps(settings))


def say(text: str) -> None:
    if dist.process_index() == 0:
        print(text)
