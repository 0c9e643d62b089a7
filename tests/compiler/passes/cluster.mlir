// RUN: plait-opt --plait-cluster %s | FileCheck %s

!x = !graph.tensor<float32, [64, 64]>
!t = !graph.tensor<float32, [64, 64], [1, 64]>

// The product lies between the first exp and the sum, so they cannot be together. The tanh can join
// that exp, through a view, by moving ahead of the product.
// CHECK: graph.map "exp"(%arg0) in "float32" {group = 0 : i64}
// CHECK: graph.map "tanh"{{.*}} {group = 0 : i64}
// CHECK: graph.call "aten.mm.default"
// CHECK: graph.map "sqrt"{{.*}} {group = 1 : i64}
// CHECK: graph.map "add"{{.*}} {group = 1 : i64}
func.func @graph(%x: !x) -> (!x, !t) {
  %a = graph.map "exp"(%x) in "float32" : (!x) -> !x
  %b = graph.call "aten.mm.default"(%a, %a) [0 : index, 1 : index] : (!x, !x) -> !x
  %view = graph.view %a : (!x) -> !t
  %c = graph.map "tanh"(%view) in "float32" : (!t) -> !t
  %d = graph.map "sqrt"(%b) in "float32" : (!x) -> !x
  %e = graph.map "add"(%a, %d) in "float32" : (!x, !x) -> !x
  return %e, %c : !x, !t
}
