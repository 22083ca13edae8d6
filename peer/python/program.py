"""Runs the program that the command line names on PyTorch's tensors."""

import subprocess
import sys
import tempfile

from safetensors.torch import load_file, save_file


def run(flags, device="cpu", **tensors):
    """The tensors that `allfuse run` writes, stacked by rank."""
    return run_files(flags, [tensors], device)


def run_files(flags, files, device="cpu"):
    """The same from several files, each given as its tensors."""
    if len(sys.argv) != 2:
        sys.exit(f"usage: {sys.argv[0]} PATH_TO_ALLFUSE")
    with tempfile.TemporaryDirectory() as folder:
        *sources, result = [f"{folder}/{index}.safetensors" for index in range(len(files) + 1)]
        for tensors, source in zip(files, sources):
            save_file({name: it.detach().contiguous().clone() for name, it in tensors.items()}, source)
        command = [sys.argv[1], "run", *sources, "--out", result, "--device", device, *flags.split()]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"allfuse run {flags}: {done.stderr}")
        return load_file(result)
