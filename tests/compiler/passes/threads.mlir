// RUN: mapped() { plait-opt %s --split-input-file --plait-cluster --plait-split --plait-outline \
// RUN:   --plait-interchange --plait-fuse-loops --plait-map-to-threads --canonicalize --cse "$@"; }
// RUN: mapped | FileCheck %s --implicit-check-not=gpu.barrier --implicit-check-not=linalg
// RUN: mapped --plait-print-ptx -o /dev/null | FileCheck %s --check-prefix=PTX

// One flat loop, in which neighbouring threads take neighbouring elements, four at a time.
!x = !graph.tensor<float32, [65536, 65537]>
func.func @graph(%x: !x) -> !x {
  %y = graph.map "mul"(%x, %x) in "float32" : (!x, !x) -> !x
  return %y : !x
}

// CHECK: gpu.func @kernel_0_0
// CHECK-SAME: work = #graph.sizes<[4295032832]>
// CHECK: %[[FIRST:.*]] = arith.addi %{{.*}}, %thread_id_x
// CHECK: scf.for %[[AT:.*]] = %[[FIRST]] to
// CHECK-NEXT: memref.load %arg0[%[[AT]]]
// CHECK-COUNT-3: memref.load
// CHECK-COUNT-4: memref.store

// PTX: .target sm_90
// PTX: .entry kernel_0_0(
// PTX: .maxntid 256
// PTX: 4295032832
// PTX: ld.global.nc

// -----

// Two teams of four warps. A row's temporaries and each team's sums of columns are in shared memory.
!x = !graph.tensor<bfloat16, [s0, 1024]>
!rows = !graph.tensor<float32, [s0, 1]>
!columns = !graph.tensor<float32, [1, 1024]>
module attributes {graph.hints = array<i64: 5000>} {
  func.func @graph(%x: !x) -> (!x, !columns) {
    %e = graph.map "exp"(%x) in "float32" : (!x) -> !x
    %s = graph.reduce "sum" %e : (!x) -> !rows
    %y = graph.map "mul"(%e, %s) in "float32" : (!x, !rows) -> !x
    %t = graph.reduce "sum" %y : (!x) -> !columns
    return %y, %t : !x, !columns
  }
}

// CHECK: launches = ["kernel_0_0", "kernel_0_1"]
// CHECK: gpu.func @kernel_0_0({{.*}}, %[[ROWS:.*]]: index, %[[COPIES:[^:]*]]: index)
// CHECK-SAME: workgroup(%[[SUMS:[^ ]*]] : memref<2048xf32
// CHECK-SAME: teams = 2
// CHECK-SAME: workspace = #graph.sizes<[4096 * s1]>
// CHECK: memref.store %cst, %[[SUMS]]
// CHECK: gpu.barrier
// CHECK-NEXT: scf.for %{{.*}} = %c0 to %[[ROWS]] step %[[COPIES]]
// CHECK-COUNT-5: gpu.shuffle xor
// CHECK: memref.store %{{.*}}, %[[WARPS:.*]][%thread_id_x]
// CHECK-NEXT: gpu.barrier
// CHECK-NEXT: scf.if
// CHECK-COUNT-3: memref.load %[[WARPS]]
// CHECK: gpu.barrier
// CHECK: memref.load %[[SUMS]]
// CHECK: gpu.barrier
// CHECK: memref.store %{{.*}}, %arg2
// CHECK: gpu.barrier

// The second launch adds the copies up, with a warp's threads side by side in the columns.
// CHECK: gpu.func @kernel_0_1
// CHECK-SAME: rows = #graph.sizes<[1024]>, teams = 32
// CHECK: arith.remui %thread_id_x, %c32
// CHECK-NOT: gpu.shuffle
// CHECK-COUNT-2: gpu.barrier

// PTX: .entry kernel_0_0(
// PTX: .shared
// PTX: shfl.sync.bfly
// PTX: bar.sync
// PTX: .entry kernel_0_1(

// -----

// A warp for each short row. A temporary of unknown size is in the workspace, once for each team.
!x = !graph.tensor<float32, [5000, s0]>
!rows = !graph.tensor<float32, [5000, 1]>
module attributes {graph.hints = array<i64: 20>} {
  func.func @graph(%x: !x) -> !x {
    %a = graph.map "mul"(%x, %x) in "float32" : (!x, !x) -> !x
    %e = graph.map "exp"(%a) in "float32" : (!x) -> !x
    %s = graph.reduce "sum" %e : (!x) -> !rows
    %y = graph.map "mul"(%e, %s) in "float32" : (!x, !rows) -> !x
    return %y : !x
  }
}

// CHECK: gpu.func @kernel_0_0
// CHECK-SAME: teams = 8 : i64, workspace = #graph.sizes<[32 * s0 * s2]>
// CHECK-COUNT-5: gpu.shuffle xor
// CHECK-COUNT-2: gpu.barrier

// What other threads write is not read through the read-only cache.
// PTX: .entry kernel_0_0(
// PTX: ld.global.nc
// PTX: bar.sync
// PTX-NOT: ld.global.nc
// PTX: ld.global.b32
// PTX-NOT: ld.global.nc
