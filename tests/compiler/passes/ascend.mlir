// RUN: fuse="--plait-cluster --plait-split --plait-outline --plait-interchange --plait-fuse-loops"
// RUN: plait-opt %s --split-input-file $fuse --plait-tile-for-ascend --cse | FileCheck %s
// RUN: plait-opt %s --split-input-file $fuse --plait-tile-for-ascend --cse \
// RUN:   --plait-print-for-ascend -o /dev/null | FileCheck %s --check-prefix=HIVM

// Cores take turns at tiles of four rows. The powers and the cores' maxima stay on the chip.
!x = !graph.tensor<bfloat16, [s0, 1000]>
!wide = !graph.tensor<float32, [s0, 1000]>
!row = !graph.tensor<float32, [s0, 1]>
!column = !graph.tensor<float32, [1, 1000]>

// CHECK-LABEL: func.func @kernel_0(
// CHECK-SAME: %[[CORES:arg5]]: index, %[[CORE:arg6]]: index, %[[COPIES:arg7]]: memref<?xf32>
// CHECK-SAME: extents = #graph.sizes<[s0]>
// CHECK-SAME: scratch = #graph.sizes<[4000]>, ascend.steps = #graph.sizes<[4]>
// CHECK: memref.alloca() : memref<4x1000xf32>
// CHECK: scf.for %{{.*}} = %[[CORE]] to %{{.*}} step %[[CORES]]
// CHECK:   %[[ROWS:.*]] = arith.minsi
// CHECK:   reinterpret_cast %arg0 {{.*}} sizes: [%[[ROWS]], 1000], strides: [1000, 1]
// CHECK-NOT: scf.for
// CHECK: reinterpret_cast %[[COPIES]]
// CHECK: func.func @kernel_0_combine0(

// HIVM-LABEL: func.func @kernel_0(%arg0: memref<?xbf16, #hivm.address_space<gm>>
// HIVM-SAME: attributes {hacc.entry, hacc.function_kind = #hacc.function_kind<DEVICE>}
// HIVM: hivm.hir.get_block_idx -> i64
// HIVM: memref.alloc() : memref<4x1000xf32, #hivm.address_space<ub>>
// HIVM: hivm.hir.load ins({{.*}}<gm>>) outs(%[[X:[^ ]*]] : {{.*}}<ub>>)
// HIVM: hivm.hir.vcast ins(%[[X]] : {{.*}}) round_mode = <rint>
// HIVM: hivm.hir.vexp ins({{.*}}) outs(%[[POWER:[^ ]*]] :
// HIVM: hivm.hir.vreduce <sum> ins(%[[POWER]] : {{.*}}) reduce_dims = [1]
// HIVM: hivm.hir.vbrc ins({{.*}}) outs(%[[SUM:[^ ]*]] : {{.*}}) broadcast_dims = [1]
// HIVM: hivm.hir.vdiv ins(%[[POWER]], %[[SUM]] :
// HIVM: hivm.hir.vreduce <max> ins({{.*}}) reduce_dims = [0]
// HIVM: hivm.hir.store ins({{.*}}<ub>>) outs({{.*}}<gm>>)
// HIVM: func.func @kernel_0_combine0(
// HIVM: hivm.hir.vmax
module attributes {graph.hints = array<i64: 4096>} {
  func.func @graph(%x: !x) -> (!x, !column) {
    %power = graph.map "exp"(%x) in "float32" : (!x) -> !wide
    %sum = graph.reduce "sum" %power : (!wide) -> !row
    %share = graph.map "div"(%power, %sum) in "float32" : (!wide, !row) -> !wide
    %y = graph.map "copy"(%share) in "float32" : (!wide) -> !x
    %top = graph.reduce "max" %share : (!wide) -> !column
    return %y, %top : !x, !column
  }
}

// -----

// A row of any length takes inner tiles, and its temporary lies in the core's scratch.
!x = !graph.tensor<float32, [512, s0]>
!row = !graph.tensor<float32, [512, 1]>

// CHECK-LABEL: func.func @kernel_0(
// CHECK-SAME: scratch = #graph.sizes<[4 * s0]>, ascend.steps = #graph.sizes<[1]>
// CHECK: scf.for %{{.*}} to %c512 step
// CHECK:   scf.for %{{.*}} to %arg2 step %c4096
// CHECK:     math.exp
// CHECK:   scf.for %{{.*}} to %arg2 step %c4096
// CHECK:     arith.divf
// CHECK-NOT: combine

// HIVM-LABEL: func.func @kernel_0(
// HIVM: hivm.hir.store
// HIVM: hivm.hir.pipe_barrier[<PIPE_ALL>]
// HIVM-NEXT: hivm.hir.load
module attributes {graph.hints = array<i64: 65536>} {
  func.func @graph(%x: !x) -> !x {
    %power = graph.map "sigmoid"(%x) in "float32" : (!x) -> !x
    %sum = graph.reduce "sum" %power : (!x) -> !row
    %y = graph.map "div"(%power, %sum) in "float32" : (!x, !row) -> !x
    return %y : !x
  }
}

// -----

// With few rows and many columns, each core sums whole columns and needs no copy.
!x = !graph.tensor<float32, [3, 1048576]>
!column = !graph.tensor<float32, [1, 1048576]>

// CHECK-LABEL: func.func @kernel_0(
// CHECK-SAME: extents = #graph.sizes<[1048576]>
// CHECK-SAME: scratch = #graph.sizes<[]>, ascend.steps = #graph.sizes<[4096]>
// CHECK-NOT: combine
func.func @graph(%x: !x) -> !column {
  %y = graph.reduce "sum" %x : (!x) -> !column
  return %y : !column
}
