"""Checks Ascend IR against what AscendNPU IR publishes, above all in HIVMVectorOps.td."""

import math
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from compiler.test_passes import PATH

UNIFIED_BUFFER = 192 * 1024
REAL, NUMBER = "(f16|f32)", "(i16|i32|i64|f16|f32)"

# An instruction, with each operand as its memory and element type.
FORMS = [
    r"load gm (\w+) -> ub \1",
    r"store ub (\w+) -> gm \1",
    r"copy ub (\w+) -> ub \1",
    rf"v(?:add|sub|mul|max|min) ub {NUMBER} (ub|scalar) \1 -> ub \1",
    rf"vdiv ub {REAL} ub \1 -> ub \1",
    rf"v(?:abs|exp|ln|sqrt) ub {REAL} -> ub \1",
    r"v(?:and|or|xor) ub (i\d+) ub \1 -> ub \1",
    rf"vcmp ub {NUMBER} (ub|scalar) \1 -> ub i1 compare_mode = <(eq|ne|lt|le|gt|ge)>",
    rf"vsel ub i1 ub {NUMBER} ub \1 -> ub \1",
    r"vbrc scalar (\w+) -> ub \1",
    r"vbrc ub (\w+) -> ub \1 broadcast_dims = \[[01]\]",
    rf"vreduce <(?:sum|prod|max|min)> ub {NUMBER} -> ub \1 reduce_dims = \[[01]\]",
    *(
        rf"vcast ub {source} -> ub {result} round_mode = <{mode}>"
        for source, result, mode in [
            ("f32", "(f32|b?f16|i16|i32|i64)", "(rint|floor|ceil|trunc)"),
            ("f16", "(i8|i16|i32)", "(rint|floor|ceil|trunc)"),
            ("(b?f16|i16|i32|i64)", "f32", "rint"),
            ("i8", "f16", "rint"),
            ("i32", "i64", "rint"),
            ("i64", "i32", "truncwithoverflow"),
            ("(i16|i32)", "(i8|i16)", "truncwithoverflow"),
        ]
    ),
]
INSTRUCTION = re.compile(r"hivm\.hir\.(.+) ins\((.+) : (.+)\) outs\((.+) : (.+)\)(.*)")
TYPE = re.compile(r"memref<([?\d]+x[?\d]+)x(\w+)(?:, strided<(.*?)>)?, #hivm.address_space<(..)>>")


def _run(tool, *arguments, text):
    if not (path := shutil.which(tool, path=PATH)):
        pytest.skip(f"needs {tool}")
    result = subprocess.run(
        [path, *arguments], input=text, capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 0, result.stderr


def _bytes(element):
    return math.ceil(int(re.sub(r"\D", "", element)) / 8)


def _operands(types):
    tiles = TYPE.sub(lambda tile: f"{tile[4]} {tile[2]}", types).split(", ")
    return " ".join(tile if " " in tile else f"scalar {tile}" for tile in tiles)


def _in_generic_form(match):
    name, inputs, input_types, output, output_type, mode = match.groups()
    form = f"{name} {_operands(input_types)} -> {_operands(output_type)}{mode}"
    assert any(re.fullmatch(published, form) for published in FORMS), form
    tiles = TYPE.findall(input_types + output_type)
    assert "_dims" in mode or len({shape for shape, *_ in tiles}) == 1, match[0]
    for shape, element, layout, memory in tiles:
        if memory == "ub" and layout and not shape.endswith("x1"):
            row, column, *offset = re.findall(r"\d+", layout)
            assert column == "1"
            assert all(int(each) * _bytes(element) % 32 == 0 for each in (row, *offset)), match[0]
    return f'"hivm.op"({inputs}, {output}) : ({input_types}, {output_type}) -> ()'


def check_dumps(folder):
    """Returns the text of each function."""
    texts = [file.read_text() for file in sorted(folder.glob("*/*.hivm.mlir"))]
    assert texts
    for text in texts:
        assert text.startswith("module"), text
        check = Path(__file__).with_suffix(".check")
        _run(
            "FileCheck", check, "--implicit-check-not={{linalg|math\\.|graph|alloca\\(}}", text=text
        )
        allocations = re.findall(r"memref.alloc\(\) : memref<(\d+)x(\d+)x(\w+)", text)
        rows = [(int(n), int(width) * _bytes(element)) for n, width, element in allocations]
        assert sum(n * math.ceil(row / 32) * 32 for n, row in rows) <= UNIFIED_BUFFER

    # MLIR verifies the rest: names, types, and the dialects that it has too.
    generic = INSTRUCTION.sub(_in_generic_form, "".join(texts))
    for published, known in [
        (r"hivm.hir.get_block_idx -> i64", '"hivm.op"() : () -> i64'),
        (r"hivm.hir.pipe_barrier\[<PIPE_ALL>\]", ""),
        (r"#hivm.address_space<(gm|ub)>", r'"\1"'),
    ]:
        generic = re.sub(published, known, generic)
    _run("plait-opt", "--allow-unregistered-dialect", text=generic)
    return texts
