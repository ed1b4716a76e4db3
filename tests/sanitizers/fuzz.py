"""Fuzzes the SparseTucker decoder under ASan and UBSan: python -m tests.sanitizers.fuzz [FLAG...]

It needs clang++. The flags go to libFuzzer; without any, it makes a short seeded run.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import tdmer
from tdmer.ops._backends import backend_name
from tdmer.ops._sparse_format import native_tables_on
from tests.photos import photo_crops

HERE = Path(__file__).resolve().parent
CSRC = HERE.parents[1] / "csrc"
SHORT_RUN = ["-seed=1", "-runs=60000"]


def write_tables(folder):
    path = folder / "tables.bin"
    path.write_bytes(native_tables_on(torch.device("cpu")).numpy().tobytes())
    return path


def write_corpus(folder):
    """Sound codes, and the longest streams that a shape may have."""
    folder.mkdir()
    for shape in [(3, 32, 32), (1, 1, 5), (2, 70, 9), (4, 16, 40), (6, 33, 17)]:
        header = bytes(size - 1 for size in shape)
        for quality in (0, 50, 100):
            (code,) = tdmer.SparseTucker(quality).encode_packed(photo_crops(1, shape)).as_bytes()
            (folder / f"{shape}-{quality}").write_bytes(header + code)
    (folder / "longest").write_bytes(bytes(3) + b"\xff" * 944)
    return folder


def build(program):
    """For AVX2 where this CPU has it, since that build has intrinsics of its own."""
    wide = ["-mavx2", "-mfma", "-mbmi2"] if backend_name("cpu").startswith("avx") else []
    checks = ["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
    sources = [HERE / "fuzz_decoder.cpp", CSRC / "cpu" / "sparse_decode.cpp"]
    defines = ["-DTDMER_ISA=fuzzed", "-DTDMER_COMPACT"]
    options = ["-std=c++17", "-O1", "-g1", *defines, f"-I{CSRC}", *wide, *checks]
    subprocess.run(["clang++", *options, *sources, "-o", program], check=True)
    return program


def main(flags):
    findings = HERE.parents[1] / "build" / "fuzz"
    findings.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = [build(findings / "fuzzer"), write_corpus(folder / "corpus"), "-verbosity=0"]
        command += ["-print_final_stats=1", f"-artifact_prefix={findings}/", *(flags or SHORT_RUN)]
        environment = os.environ | {"TDMER_TABLES": str(write_tables(folder))}
        return subprocess.run(command, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
