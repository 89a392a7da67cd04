"""Compiling a small function with LLVM alone, for programs that may never need Numba."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from hal_cpu.simd.forks import compiling
from hal_cpu.simd.values import INT64, Target, Value, llvm_type


def standalone(body: Callable[..., None]) -> Callable[..., None]:
    """`body`, of int64 arguments, as it is written: nothing optimises it. It releases the GIL."""
    count = body.__code__.co_argcount
    with compiling():
        from llvmlite import binding

        module, signature = ir.Module(), ir.FunctionType(ir.VoidType(), [llvm_type(INT64)] * count)
        function = ir.Function(module, signature, body.__name__)
        Target.builder = ir.IRBuilder(function.append_basic_block())
        body(*(Value([arg], INT64) for arg in function.args))
        Target.builder.ret_void()

        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
            features=binding.get_host_cpu_features().flatten(), jit=True
        )
        engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
        engine.finalize_object()
        start = engine.get_function_address(body.__name__)
    compiled: Any = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * count)(start)
    compiled.engine = engine  # which owns the code
    return compiled  # type: ignore[no-any-return]
