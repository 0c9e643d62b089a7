// RUN: plait-opt --split-input-file --plait-cluster --plait-split %s | FileCheck %s

!x = !graph.tensor<float32, [512, 512]>
!rows = !graph.tensor<float32, [512, 1]>

// A row's sum can be used in the same kernel.
// CHECK-COUNT-3: {group = 0 : i64}
func.func @graph(%x: !x) -> !x {
  %e = graph.map "exp"(%x) in "float32" : (!x) -> !x
  %s = graph.reduce "sum" %e : (!x) -> !rows
  %y = graph.map "mul"(%e, %s) in "float32" : (!x, !rows) -> !x
  return %y : !x
}

// -----

!x = !graph.tensor<float32, [512, 512]>
!columns = !graph.tensor<float32, [1, 512]>

// A column's sum is known only after the last row.
// CHECK: graph.map "exp"{{.*}} {group = 0 : i64}
// CHECK: graph.reduce{{.*}} {group = 0 : i64}
// CHECK: graph.map "mul"{{.*}} {apart = "together they would have too few independent rows", group = 1
func.func @graph(%x: !x) -> !x {
  %e = graph.map "exp"(%x) in "float32" : (!x) -> !x
  %s = graph.reduce "sum" %e : (!x) -> !columns
  %y = graph.map "mul"(%e, %s) in "float32" : (!x, !columns) -> !x
  return %y : !x
}

// -----

!x = !graph.tensor<float32, [512, 512]>
!later = !graph.tensor<float32, [511, 512], [512, 1], 512>
!earlier = !graph.tensor<float32, [511, 512]>

// Nor may a row read the next.
// CHECK: graph.map "exp"{{.*}} {group = 0 : i64}
// CHECK: graph.map "mul"{{.*}} group = 1
func.func @graph(%x: !x) -> !earlier {
  %e = graph.map "exp"(%x) in "float32" : (!x) -> !x
  %a = graph.view %e : (!x) -> !later
  %b = graph.view %e : (!x) -> !earlier
  %y = graph.map "mul"(%a, %b) in "float32" : (!later, !earlier) -> !earlier
  return %y : !earlier
}
