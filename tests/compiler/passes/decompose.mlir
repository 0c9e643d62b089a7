// RUN: plait-opt --split-input-file --plait-decompose %s | FileCheck %s

!x = !graph.tensor<bfloat16, [s0, 8], [1, s0]>
!w = !graph.tensor<float32, []>

// Values in between are float32, and lie as the result does. That keeps its type.
// CHECK-LABEL: @graph
// CHECK: %[[GATE:.*]] = graph.map "sigmoid"(%arg0) in "float32" {origin = "aten.silu.default"}
// CHECK-SAME: -> !graph.tensor<float32, [s0, 8], [1, s0]>
// CHECK: %[[Y:.*]] = graph.map "mul"(%arg0, %[[GATE]]) in "float32"
// CHECK-SAME: -> !graph.tensor<bfloat16, [s0, 8], [1, s0]>
// A tensor without dims does not widen a comparison.
// CHECK: graph.map "gt"(%[[Y]], %arg1) in "bfloat16"
module attributes {graph.hints = array<i64: 5>} {
  func.func @graph(%x: !x, %w: !w) -> !graph.tensor<bool, [s0, 8], [1, s0]> {
    %y = graph.call "aten.silu.default"(%x) [0 : index] : (!x) -> !x
    %z = graph.call "aten.gt.Tensor"(%y, %w) [0 : index, 1 : index]
        : (!x, !w) -> !graph.tensor<bool, [s0, 8], [1, s0]>
    return %z : !graph.tensor<bool, [s0, 8], [1, s0]>
  }
}

// -----

!x = !graph.tensor<bfloat16, [4, 8]>

// One exponential for each element, and one division for each row.
// CHECK-LABEL: @graph
// CHECK: %[[PEAK:.*]] = graph.reduce "peak" %arg0 {{.*}}pattern = "softmax 0"}
// CHECK-NEXT: graph.map "sub"(%arg0, %[[PEAK]]) in "float32" {exact
// CHECK-NEXT: %[[E:.*]] = graph.map "exp"
// CHECK-NEXT: graph.reduce "sum" %[[E]]
// CHECK: %[[INVERSE:.*]] = graph.map "div"{{.*}} -> !graph.tensor<float32, [4, 1]>
// CHECK-NEXT: graph.map "mul"(%[[E]], %[[INVERSE]]) {{.*}}pattern = "softmax 0"}
// CHECK-NEXT: return
func.func @graph(%x: !x) -> !x {
  %y = graph.call "aten._softmax.default"(%x) [0 : index, -1, false] : (!x) -> !x
  return %y : !x
}

// -----

!x = !graph.tensor<float32, [4, 8]>
!targets = !graph.tensor<int64, [4]>
!one = !graph.tensor<float32, []>

// The backward of cross-entropy is one pass, with no scatter and no sum.
// CHECK-LABEL: @graph
// CHECK: graph.call "aten.arange.default"() [8, "int32", unit, "cpu", unit]
// CHECK-NOT: graph.{{call|reduce}}
// CHECK: return
func.func @graph(%g: !one, %y: !x, %targets: !targets, %count: !one) -> !x {
  %0 = graph.call "aten.nll_loss_backward.default"(%g, %y, %targets, %count)
      [0 : index, 1 : index, 2 : index, unit, 1, -100, 3 : index] : (!one, !x, !targets, !one) -> !x
  %1 = graph.call "aten._log_softmax_backward_data.default"(%0, %y)
      [0 : index, 1 : index, 1, "float32"] : (!x, !x) -> !x
  return %1 : !x
}

// -----

!x = !graph.tensor<float32, [4, s0]>
!rows = !graph.tensor<float32, [4]>

// A reduction keeps its dims, and a view drops them.
// CHECK-LABEL: @graph
// CHECK-DAG: %[[SUM:.*]] = graph.reduce "sum" %arg0 {{.*}} -> !graph.tensor<float32, [4, 1]>
// CHECK-DAG: %[[COUNT:.*]] = graph.size : !graph.size<s0>
// CHECK: %[[MEAN:.*]] = graph.map "div"(%[[SUM]], %[[COUNT]])
// CHECK: graph.view %[[MEAN]] {{.*}} -> !graph.tensor<float32, [4]>
module attributes {graph.hints = array<i64: 8>} {
  func.func @graph(%x: !x) -> !rows {
    %y = graph.call "aten.mean.dim"(%x) [0 : index, [-1], false, unit] : (!x) -> !rows
    return %y : !rows
  }
}

// -----

!x = !graph.tensor<float32, [4, 8]>
!left = !graph.tensor<float32, [4, 5], [8, 1]>
!right = !graph.tensor<float32, [4, 3], [8, 1], 5>

// CHECK-LABEL: @graph
// CHECK-NEXT: %[[RIGHT:.*]] = graph.view %arg0 {{.*}} -> !graph.tensor<float32, [4, 3], [8, 1], 5>
// CHECK: %[[BEFORE:.*]] = graph.map "copy"(%cst){{.*}} -> !graph.tensor<float32, [4, 1]>
// CHECK: %[[AFTER:.*]] = graph.map "copy"(%cst){{.*}} -> !graph.tensor<float32, [4, 4]>
// CHECK: graph.concat %[[BEFORE]], %[[RIGHT]], %[[AFTER]] along 1
func.func @graph(%x: !x) -> !x {
  %left, %right = graph.call "aten.split.Tensor"(%x) [0 : index, 5, 1] : (!x) -> (!left, !right)
  %y = graph.call "aten.slice_backward.default"(%right) [0 : index, [4, 8], 1, -7, 4, 1]
      : (!right) -> !x
  return %y : !x
}

// -----

!x = !graph.tensor<float32, [4, 8]>
!column = !graph.tensor<float32, [4, 1]>
!expanded = !graph.tensor<float32, [4, 8], [1, 0]>

// What is the same along a row is computed once for it, and a filled tensor is a constant.
// CHECK-LABEL: @graph
// CHECK: %[[SCALE:.*]] = graph.map "div"(%arg1, %c8_i64){{.*}} -> !graph.tensor<float32, [4, 1]>
// CHECK-NOT: "copy"
// CHECK: graph.map "where"(%arg0, %[[SCALE]], %cst){{.*}} -> !graph.tensor<float32, [4, 8]>
func.func @graph(%x: !x, %column: !column) -> !x {
  %wide = graph.call "aten.expand.default"(%column) [0 : index, [4, 8], false]
      : (!column) -> !expanded
  %scale = graph.call "aten.div.Scalar"(%wide) [0 : index, 8] : (!expanded) -> !x
  %zeros = graph.call "aten.zeros.default"() [[4, 8], unit, unit, "cpu", false] : () -> !x
  %y = graph.call "aten.where.self"(%x, %scale, %zeros) [0 : index, 1 : index, 2 : index]
      : (!x, !x, !x) -> !x
  return %y : !x
}

// -----

!x = !graph.tensor<float32, [4, 4]>

// Equal values merge whatever their origin, and needless copies go. Outputs keep their own storage.
// CHECK-LABEL: @graph
// CHECK-NEXT: %[[SQUARE:.*]] = graph.map "mul"(%arg0, %arg0)
// CHECK-NEXT: graph.call "aten.mm.default"(%[[SQUARE]], %arg0)
// CHECK-NEXT: %[[AGAIN:.*]] = graph.map "mul"(%arg0, %arg0)
// CHECK-NEXT: %[[COPY:.*]] = graph.map "copy"(%arg0)
// CHECK-NEXT: return %[[SQUARE]], %[[AGAIN]], %[[COPY]]
func.func @graph(%x: !x) -> (!x, !x, !x) {
  %dead = graph.call "aten.exp.default"(%x) [0 : index] : (!x) -> !x
  %a = graph.call "aten.pow.Tensor_Scalar"(%x) [0 : index, 2] : (!x) -> !x
  %b = graph.call "aten.mul.Tensor"(%x) [0 : index, 0 : index] : (!x) -> !x
  %c = graph.call "aten.clone.default"(%x) [0 : index, unit] : (!x) -> !x
  %d = graph.call "aten.mm.default"(%a, %c) [0 : index, 1 : index] : (!x, !x) -> !x
  %e = graph.call "aten.mul.Tensor"(%x) [0 : index, 0 : index] : (!x) -> !x
  %f = graph.call "aten.clone.default"(%x) [0 : index, unit] : (!x) -> !x
  return %b, %e, %f : !x, !x, !x
}

// -----

!x = !graph.tensor<float32, [4]>
!double = !graph.tensor<float64, [4]>
!complex = !graph.tensor<complex64, [4]>
!empty = !graph.tensor<float32, [0]>
!unknown = !graph.tensor<float32, [s0]>
!far = !graph.tensor<float32, [4], [1], 0, "cuda:1">
!sparse = !graph.tensor<float32, [4], [2]>

// A rule that gives up half way leaves nothing behind.
// CHECK-LABEL: @graph
// CHECK-NEXT: reason = "sigmoid in float64"
// CHECK-NEXT: reason = "the dtype complex64"
// CHECK-NEXT: reason = "an empty tensor"
// CHECK-NEXT: reason = "a size that depends on data"
// CHECK-NEXT: reason = "a tensor on cuda:1"
// CHECK-NEXT: reason = "a result that is not dense"
// CHECK-NEXT: reason = "an argument that is known only at run time"
// CHECK-NEXT: reason = "a collective"
// CHECK-NEXT: reason = "an operator without a rule"
// CHECK-NEXT: reason = "given"
module attributes {graph.hints = array<i64: -1>} {
  func.func @graph(%x: !x, %double: !double, %complex: !complex, %empty: !empty,
                   %unknown: !unknown, %far: !far, %sparse: !sparse, %number: !graph.opaque) {
    %0 = graph.call "aten.gelu.default"(%double) [0 : index, "tanh"] : (!double) -> !double
    %1 = graph.call "aten.neg.default"(%complex) [0 : index] : (!complex) -> !complex
    %2 = graph.call "aten.neg.default"(%empty) [0 : index] : (!empty) -> !empty
    %3 = graph.call "aten.neg.default"(%unknown) [0 : index] : (!unknown) -> !unknown
    %4 = graph.call "aten.neg.default"(%far) [0 : index] : (!far) -> !far
    %5 = graph.call "aten.copy.default"(%sparse, %x) [0 : index, 1 : index, false]
        : (!sparse, !x) -> !sparse
    %6 = graph.call "aten.mul.Scalar"(%x, %number) [0 : index, 1 : index]
        : (!x, !graph.opaque) -> !x
    %7 = graph.call "_c10d_functional.wait_tensor.default"(%x) [0 : index] : (!x) -> !x
    %8 = graph.call "aten.sin.default"(%x) [0 : index] : (!x) -> !x
    %9 = graph.call "aten.neg.default"(%x) [0 : index] {reason = "given"} : (!x) -> !x
    return
  }
}
