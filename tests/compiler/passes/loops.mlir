// One graph, from outlining to vectors.
// RUN: nests() { plait-opt %s --plait-cluster --plait-split --plait-outline "$@"; }
// RUN: fused() { nests --plait-interchange --plait-fuse-loops --plait-fold --cse "$@"; }
// RUN: nests | FileCheck %s --check-prefix=OUTLINE
// RUN: nests --plait-interchange | FileCheck %s --check-prefix=INTERCHANGE
// RUN: fused | FileCheck %s --check-prefix=FUSE
// RUN: fused --plait-tile | FileCheck %s --check-prefix=TILE
// RUN: fused --plait-tile --plait-vectorize | FileCheck %s --check-prefix=VECTORIZE
// RUN: fused --plait-tile --plait-vectorize --plait-approximate | FileCheck %s --check-prefix=APPROXIMATE

// Heads come before tokens, but lie within them.
!x = !graph.tensor<bfloat16, [3, s0, 100], [100, 300, 1]>
!rows = !graph.tensor<float32, [3, s0, 1]>
!columns = !graph.tensor<float32, [1, 1, 100]>

module attributes {graph.hints = array<i64: 500>} {
  func.func @graph(%x: !x, %w: !columns) -> (!x, !columns) {
    %a = graph.map "mul"(%x, %w) in "float32" : (!x, !columns) -> !x
    %e = graph.map "exp"(%a) in "float32" : (!x) -> !x
    %s = graph.reduce "sum" %e : (!x) -> !rows
    %q = graph.map "sqrt"(%s) in "float32" : (!rows) -> !rows
    %y = graph.map "mul"(%e, %q) in "float32" : (!x, !rows) -> !x
    %t = graph.reduce "sum" %y : (!x) -> !columns
    return %y, %t : !x, !columns
  }
}

// OUTLINE: graph.launch "kernel_0"(%arg0, %arg1)
// OUTLINE-NEXT: return
// OUTLINE: func.func @kernel_0(%arg0: memref<?xbf16>, %arg1: memref<?xf32>, %arg2: memref<?xbf16>, %arg3: memref<?xf32>, %arg4: index)
// OUTLINE-COUNT-4: graph.temporary
// OUTLINE: graph.window %arg0 sizes <[3, s0, 100]> strides <[100, 300, 1]>
// OUTLINE-COUNT-6: linalg.generic

// The small nest follows the order of the large ones.
// INTERCHANGE: row_axes = 2
// INTERCHANGE: graph.window %arg0 sizes <[s0, 3, 100]> strides <[300, 100, 1]>
// INTERCHANGE: sizes <[s0, 3]> strides <[1, s0]>

// Two passes over a row, and nothing is rounded but what is stored for good.
// FUSE-COUNT-3: graph.temporary : memref<?xf32>
// FUSE-NOT: graph.temporary
// FUSE: linalg.generic {{.*}} ["parallel", "parallel", "reduction"]
// FUSE-NOT: truncf
// FUSE: math.exp
// FUSE-NEXT: arith.addf
// FUSE: linalg.generic {{.*}} ["parallel", "parallel"]
// FUSE: linalg.generic {{.*}} ["reduction", "reduction", "parallel"]
// FUSE: truncf
// FUSE-NOT: linalg.generic

// A temporary holds one row, and each share has its own sums of columns.
// TILE: work = #graph.sizes<[3 * s0, 1, 1,
// TILE: memref.alloca() {{.*}} memref<100xf32>
// TILE: memref.view
// TILE: affine.for %{{.*}} = %arg5 to %arg6
// TILE: affine.for %{{.*}} = 0 to 100 iter_args
// TILE: func.func @kernel_0_finish
// TILE-NOT: linalg

// VECTORIZE: affine.for %{{.*}} = %arg5 to %arg6
// VECTORIZE: scf.for {{.*}} -> (vector<{{(16|32|64)}}xf32>)
// VECTORIZE: vector.load %arg0
// VECTORIZE: math.exp {{.*}} : vector<
// VECTORIZE: vector.shuffle
// VECTORIZE: math.exp {{.*}} : vector<4xf32>
// VECTORIZE-NOT: innermost

// APPROXIMATE: func.func @kernel_0(%arg0: memref<?xi16>
// APPROXIMATE-NOT: {{bf16|math.exp}}
// APPROXIMATE: math.fma
// APPROXIMATE-NOT: {{bf16|math.exp}}
