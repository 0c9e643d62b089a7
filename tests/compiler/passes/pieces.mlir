// RUN: plait-opt %s --plait-cluster --plait-split --plait-outline --plait-interchange \
// RUN:   --plait-fuse-loops --plait-tile --plait-vectorize --canonicalize --lower-affine \
// RUN:   --convert-scf-to-cf --convert-to-llvm | FileCheck %s

// Threads share one long loop by pieces, and offsets past 2^31 have 64 bits.
!x = !graph.tensor<float32, [65536, 65537]>

// CHECK: work = #graph.sizes<[1, 4295032832, 8192, 4295032832, 0]>
// CHECK: llvm.mlir.constant(4295032832 : index) : i64
// CHECK-NOT: {{(add|mul|trunc|getelementptr).* i32}}
func.func @graph(%x: !x) -> !x {
  %y = graph.map "mul"(%x, %x) in "float32" : (!x, !x) -> !x
  return %y : !x
}
