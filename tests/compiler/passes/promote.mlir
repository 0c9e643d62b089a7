// RUN: plait-opt --plait-promote %s | FileCheck %s

!x = !graph.tensor<bfloat16, [4, 8]>
!t = !graph.tensor<bfloat16, [8, 4], [1, 8]>
!wide = !graph.tensor<float32, [4, 8]>
!rows = !graph.tensor<float32, [4, 1]>
!mask = !graph.tensor<bool, [8, 4], [1, 8]>
!whole = !graph.tensor<int32, [4, 8]>

func.func @graph(%x: !x, %wide: !wide) {
  // A comparison reaches back through views, and as far as a call.
  // CHECK: "sqrt"(%arg0) in "float32" :
  // CHECK: "exp"{{.*}} {exact}
  // CHECK: "mul"{{.*}} {exact}
  // CHECK: "gt"{{.*}} {exact}
  // CHECK: "where"{{.*}} in "float32" :
  %root = graph.map "sqrt"(%x) in "float32" : (!x) -> !x
  %sine = graph.call "aten.sin.default"(%root) [0 : index] : (!x) -> !x
  %power = graph.map "exp"(%sine) in "float32" : (!x) -> !x
  %product = graph.map "mul"(%power, %x) in "float32" : (!x, !x) -> !x
  %view = graph.view %product : (!x) -> !t
  %mask = graph.map "gt"(%view, %view) in "bfloat16" : (!t, !t) -> !mask
  %chosen = graph.map "where"(%mask, %view, %view) in "float32" : (!mask, !t, !t) -> !t

  // A maximum does, and a peak does not.
  // CHECK: "add"{{.*}} {exact}
  // CHECK: "sub"(%arg0, %arg0) in "float32" :
  %sum = graph.map "add"(%x, %x) in "float32" : (!x, !x) -> !x
  %most = graph.reduce "max" %sum : (!x) -> !rows
  %difference = graph.map "sub"(%x, %x) in "float32" : (!x, !x) -> !x
  %peak = graph.reduce "peak" %difference : (!x) -> !rows

  // So do a conversion to integers and a kink.
  // CHECK: "log"{{.*}} {exact}
  // CHECK: "erf"{{.*}} {exact}
  %logarithm = graph.map "log"(%x) in "float32" : (!x) -> !x
  %whole = graph.map "copy"(%logarithm) in "int32" : (!x) -> !whole
  %erf = graph.map "erf"(%x) in "float32" : (!x) -> !x
  %kink = graph.map "abs"(%erf) in "float32" : (!x) -> !x

  // A narrowing that the program asks for is exact itself, and a decomposition's own is not.
  // CHECK: "tanh"(%arg1) in "float32" :
  // CHECK: "copy"{{.*}} {exact, origin = "aten._to_copy.default"}
  // CHECK: "copy"{{.*}} {origin = "aten._to_copy.default"}
  // CHECK: "copy"{{.*}} {origin = "aten.sum.default"}
  %tanh = graph.map "tanh"(%wide) in "float32" : (!wide) -> !wide
  %asked = graph.map "copy"(%tanh) in "bfloat16" {origin = "aten._to_copy.default"} : (!wide) -> !x
  %back = graph.map "copy"(%x) in "float32" {origin = "aten._to_copy.default"} : (!x) -> !wide
  %own = graph.map "copy"(%tanh) in "bfloat16" {origin = "aten.sum.default"} : (!wide) -> !x
  return
}
