"""The manual's shell commands that the tests do not run as they are written. All others they do."""

import re
import shutil

# Each matches a whole command. Its syntax and the names in it are still checked.
NOT_RUN = {
    r"python3 -m venv env|(env/bin/)?pip install .*": "it installs, as make test-install does",
    r"make (demo|test|generate|record-api|test-install|wheel)": "it builds or tests everything",
    r"go test \./ops .*": "make test runs it for every op",
    r"make bench\b.*": "it takes over an hour, and some of it needs a GPU",
    r"make test-gpu": "it needs a GPU",
    r"mpiexec (-hosts|--host) .*|srun .*": "it needs several machines",
}
if not shutil.which("curl"):
    NOT_RUN["curl .*"] = "the tests need only Go, a C compiler and Python"

# Each is a pattern, and what replaces it. The page's runner sets the variables.
STAND_INS = {
    # Training to the end takes minutes.
    r"examples/train_gpt\b.*": r"\g<0> --steps 2 --batch 2 --sample 1",
    r"examples/train_resnet.py.*": r"\g<0> --steps 2",
    # There is no GPU.
    r"MESHCAST_DEVICE=cuda": "MESHCAST_DEVICE=xla_cpu",
    # There may be no network. Names on the Hub are those of tiny_models.py.
    r"hf download (\S+) --local-dir (\S+) .*": r'cp -r "$HF_HUB_CACHE/folders/\1" \2',
    r"go mod tidy": 'cp "$CLONE/go.sum" .',
    # Nothing outside the page's folder may change, and the usual port may be taken.
    r"/path/to/the/clone": '"$CLONE"',
    r"make install": 'make -C "$CLONE" -o lib LIB="$BUILT_LIB" install',
    r"\$HOME/\.local": "$PWD/prefix",
    r"127\.0\.0\.1:8080": "127.0.0.1:$FREE_PORT",
}


def commands(code):
    """Returns a block's commands, without their comments."""
    lines = code.replace("\\\n", "").splitlines()
    return [command for line in lines if (command := re.sub(r"(^|\s+)# .*", "", line))]


def script_for(code):
    """Returns what the tests run for a block."""
    kept = [each for each in commands(code) if not any(re.fullmatch(p, each) for p in NOT_RUN)]
    script = "\n".join(kept)
    for pattern, stand_in in STAND_INS.items():
        script = re.sub(pattern, stand_in, script)
    return script
