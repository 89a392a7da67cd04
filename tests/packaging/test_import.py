import subprocess
import sys

HEAVY = {"cupy", "jax", "llvmlite", "numba", "pyarrow", "pyopencl", "pytest", "stevedore", "torch"}


def modules_after(program, folder):
    command = [sys.executable, "-c", f"{program}\nimport sys; print(*sys.modules)"]
    return set(subprocess.check_output(command, cwd=folder, text=True).split())


def unwanted(modules):
    return {name for name in modules if name in HEAVY or name.startswith("hal_")}


def test_import_loads_no_plugin_and_no_heavy_library(tmp_path):
    modules = modules_after("import hal, hal.plugin", tmp_path)
    assert "hal.ops" in modules
    assert not unwanted(modules)


def test_the_command_loads_none_before_it_knows_what_to_do(tmp_path):
    assert not unwanted(modules_after("import hal.cli", tmp_path))


def test_a_copy_on_the_cpu_loads_no_other_plugin_and_no_compiler(tmp_path):
    modules = modules_after("import hal; hal.tensor([1], place='cpu').numpy()", tmp_path)
    loaded = {name.partition(".")[0] for name in unwanted(modules)}
    assert loaded - {"llvmlite"} == {"hal_cpu", "stevedore"}
    assert "llvmlite.binding" not in modules  # LLVM itself; llvmlite.ir is a little plain Python
