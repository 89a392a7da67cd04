"""Compile the kernels on standard input as the plugin would for one GPU. Prints their headers."""

import json
import sys

import cupy

from hal_cuda.backend import Nvidia
from hal_rocm.backend import Amd

(architecture,) = sys.argv[1:]
if cupy.cuda.runtime.is_hip:
    vendor, properties = Amd(), {"gcnArchName": architecture.encode()}
else:
    vendor, properties = Nvidia(), {"major": architecture[3:-1], "minor": architecture[-1]}
    # CuPy caches this for each device, and so would ask the driver for the current one.
    compiler = cupy.cuda.compiler
    compiler._get_arch_for_options_for_nvrtc = compiler._get_arch_for_options_for_nvrtc.__wrapped__

for kernel in json.load(sys.stdin):
    try:
        binary, symbol = vendor.compile(kernel["source"], kernel["name"], properties, False)
    except cupy.cuda.compiler.CompileException as error:
        macros = kernel["source"].partition("//")[0]
        sys.exit(f"{kernel['name']} does not compile with\n{macros}\n{error}")
    assert symbol.encode() in binary
    print(binary[:64].hex())
