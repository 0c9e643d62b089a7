// RUN: plait-opt --split-input-file --plait-decompose --plait-recognise %s | FileCheck %s

!x = !graph.tensor<bfloat16, [4, 8]>
!wide = !graph.tensor<float32, [4, 8]>
!rows = !graph.tensor<float32, [4, 1]>
!w = !graph.tensor<bfloat16, [8]>

// Llama's RMSNorm, with a value saved for backward.
// CHECK-LABEL: @graph
// CHECK: graph.reduce "sum"{{.*}} pattern = "rms_norm 0"
// CHECK: graph.map "rsqrt"{{.*}} pattern = "rms_norm 0"
// CHECK: graph.map "copy"{{.*}} pattern = "rms_norm 0"
// CHECK: graph.map "mul"(%arg1, {{.*}} pattern = "rms_norm 0"
func.func @graph(%x: !x, %w: !w) -> (!x, !rows) {
  %0 = graph.call "prims.convert_element_type.default"(%x) [0 : index, "float32"] : (!x) -> !wide
  %1 = graph.call "aten.pow.Tensor_Scalar"(%0) [0 : index, 2] : (!wide) -> !wide
  %2 = graph.call "aten.mean.dim"(%1) [0 : index, [-1], true, unit] : (!wide) -> !rows
  %3 = graph.call "aten.add.Tensor"(%2) [0 : index, 1.0e-6, 1] : (!rows) -> !rows
  %4 = graph.call "aten.rsqrt.default"(%3) [0 : index] : (!rows) -> !rows
  %5 = graph.call "aten.mul.Tensor"(%0, %4) [0 : index, 1 : index] : (!wide, !rows) -> !wide
  %6 = graph.call "prims.convert_element_type.default"(%5) [0 : index, "bfloat16"] : (!wide) -> !x
  %7 = graph.call "aten.mul.Tensor"(%w, %6) [0 : index, 1 : index] : (!w, !x) -> !x
  return %7, %4 : !x, !rows
}

// -----

!x = !graph.tensor<float32, [4, 8]>
!rows = !graph.tensor<float32, [4, 1]>

// The variance's own mean is the same as the one that is subtracted.
// CHECK-LABEL: @graph
// CHECK-COUNT-2: graph.reduce "sum"{{.*}} pattern = "layer_norm 0"
// CHECK-NOT: graph.reduce
// CHECK: graph.map "sqrt"{{.*}} pattern = "layer_norm 0"
func.func @graph(%x: !x) -> !x {
  %0 = graph.call "aten.mean.dim"(%x) [0 : index, [-1], true, unit] : (!x) -> !rows
  %1 = graph.call "aten.var.correction"(%x) [0 : index, [-1], 0, true] : (!x) -> !rows
  %2 = graph.call "aten.sub.Tensor"(%x, %0) [0 : index, 1 : index, 1] : (!x, !rows) -> !x
  %3 = graph.call "aten.add.Tensor"(%1) [0 : index, 1.0e-5, 1] : (!rows) -> !rows
  %4 = graph.call "aten.sqrt.default"(%3) [0 : index] : (!rows) -> !rows
  %5 = graph.call "aten.div.Tensor"(%2, %4) [0 : index, 1 : index] : (!x, !rows) -> !x
  return %5 : !x
}

// -----

!x = !graph.tensor<float32, [4, 8]>
!rows = !graph.tensor<float32, [4, 1]>

// CHECK-LABEL: @graph
// CHECK: %[[E:.*]] = graph.map "exp"{{.*}}pattern = "softmax 0"
// CHECK: %[[INVERSE:.*]] = graph.map "div"(%cst, {{.*}} -> !graph.tensor<float32, [4, 1]>
// CHECK: graph.map "mul"(%[[E]], %[[INVERSE]]) {{.*}} pattern = "softmax 0"
func.func @graph(%x: !x) -> !x {
  %0 = graph.reduce "max" %x : (!x) -> !rows
  %1 = graph.map "sub"(%x, %0) in "float32" : (!x, !rows) -> !x
  %2 = graph.map "exp"(%1) in "float32" : (!x) -> !x
  %3 = graph.call "aten.sum.dim_IntList"(%2) [0 : index, [1], true, unit] : (!x) -> !rows
  %4 = graph.call "aten.div.Tensor"(%2, %3) [0 : index, 1 : index] : (!x, !rows) -> !x
  return %4 : !x
}

// -----

!x = !graph.tensor<float32, [4, 8]>

// GPT-2's GELU becomes a sigmoid,
// CHECK-LABEL: @graph
// CHECK-NOT: graph.map "tanh"
// CHECK: %[[GATE:.*]] = graph.map "sigmoid"{{.*}} pattern = "gelu 0"
// CHECK-NEXT: graph.map "mul"(%arg0, %[[GATE]]) {{.*}} pattern = "gelu 0"
func.func @graph(%x: !x) -> !x {
  %0 = graph.call "aten.mul.Tensor"(%x) [0 : index, 0.5] : (!x) -> !x
  %1 = graph.call "aten.pow.Tensor_Scalar"(%x) [0 : index, 3.0] : (!x) -> !x
  %2 = graph.call "aten.mul.Tensor"(%1) [0 : index, 0.044715] : (!x) -> !x
  %3 = graph.call "aten.add.Tensor"(%x, %2) [0 : index, 1 : index, 1] : (!x, !x) -> !x
  %4 = graph.call "aten.mul.Tensor"(%3) [0 : index, 0.7978845608028654] : (!x) -> !x
  %5 = graph.call "aten.tanh.default"(%4) [0 : index] : (!x) -> !x
  %6 = graph.call "aten.add.Tensor"(%5) [0 : index, 1.0, 1] : (!x) -> !x
  %7 = graph.call "aten.mul.Tensor"(%0, %6) [0 : index, 1 : index] : (!x, !x) -> !x
  return %7 : !x
}

// -----

!x = !graph.tensor<float32, [4, 8]>

// but not if its tanh is needed anyway.
// CHECK-LABEL: @graph
// CHECK: graph.map "tanh"{{.*}} pattern = "gelu 0"
// CHECK-NOT: sigmoid
func.func @graph(%x: !x) -> (!x, !x) {
  %0 = graph.call "aten.mul.Tensor"(%x) [0 : index, 0.5] : (!x) -> !x
  %1 = graph.call "aten.pow.Tensor_Scalar"(%x) [0 : index, 3.0] : (!x) -> !x
  %2 = graph.call "aten.mul.Tensor"(%1) [0 : index, 0.044715] : (!x) -> !x
  %3 = graph.call "aten.add.Tensor"(%x, %2) [0 : index, 1 : index, 1] : (!x, !x) -> !x
  %4 = graph.call "aten.mul.Tensor"(%3) [0 : index, 0.7978845608028654] : (!x) -> !x
  %5 = graph.call "aten.tanh.default"(%4) [0 : index] : (!x) -> !x
  %6 = graph.call "aten.add.Tensor"(%5) [0 : index, 1.0, 1] : (!x) -> !x
  %7 = graph.call "aten.mul.Tensor"(%0, %6) [0 : index, 1 : index] : (!x, !x) -> !x
  return %7, %5 : !x, !x
}

// -----

!x = !graph.tensor<float32, [4, 8]>

// A gate on another value is no SwiGLU.
// CHECK-LABEL: @graph
// CHECK-COUNT-3: pattern = "swiglu 0"
// CHECK-NOT: pattern
func.func @graph(%x: !x, %y: !x, %z: !x) -> (!x, !x) {
  %0 = graph.call "aten.silu.default"(%x) [0 : index] : (!x) -> !x
  %1 = graph.call "aten.mul.Tensor"(%y, %0) [0 : index, 1 : index] : (!x, !x) -> !x
  %2 = graph.map "sigmoid"(%z) in "float32" : (!x) -> !x
  %3 = graph.map "mul"(%x, %2) in "float32" : (!x, !x) -> !x
  %4 = graph.map "mul"(%3, %y) in "float32" : (!x, !x) -> !x
  return %1, %4 : !x, !x
}

// -----

!x = !graph.tensor<float32, [4, 8]>
!first = !graph.tensor<float32, [4, 4], [8, 1]>
!second = !graph.tensor<float32, [4, 4], [8, 1], 4>
!half = !graph.tensor<float32, [4, 4]>
!angles = !graph.tensor<float32, [8]>

// RoPE is computed half by half, and joined last.
// CHECK-LABEL: @graph
// CHECK-NOT: graph.concat
// CHECK: %[[FIRST:.*]] = graph.map "add"{{.*}} pattern = "rope 0"{{.*}} -> !graph.tensor<float32, [4, 4]>
// CHECK-NOT: graph.concat
// CHECK: %[[SECOND:.*]] = graph.map "add"{{.*}} pattern = "rope 0"{{.*}} -> !graph.tensor<float32, [4, 4]>
// CHECK-NEXT: %[[BOTH:.*]] = graph.concat %[[FIRST]], %[[SECOND]] along 1 {{.*}} pattern = "rope 0"
// CHECK-NEXT: return %[[BOTH]]
func.func @graph(%x: !x, %cos: !angles, %sin: !angles) -> !x {
  %0 = graph.call "aten.mul.Tensor"(%x, %cos) [0 : index, 1 : index] : (!x, !angles) -> !x
  %1, %2 = graph.call "aten.split.Tensor"(%x) [0 : index, 4, 1] : (!x) -> (!first, !second)
  %3 = graph.call "aten.neg.default"(%2) [0 : index] : (!second) -> !half
  %4 = graph.call "aten.cat.default"(%3, %1) [[0 : index, 1 : index], -1] : (!half, !first) -> !x
  %5 = graph.call "aten.mul.Tensor"(%4, %sin) [0 : index, 1 : index] : (!x, !angles) -> !x
  %6 = graph.call "aten.add.Tensor"(%0, %5) [0 : index, 1 : index, 1] : (!x, !x) -> !x
  return %6 : !x
}

// -----

!x = !graph.tensor<float32, [4, 8]>
!half = !graph.tensor<float32, [4, 4]>

// The gradients of two halves are joined without a tensor of zeros.
// CHECK-LABEL: @graph
// CHECK-NOT: "copy"
// CHECK: graph.concat
// CHECK-NEXT: return
func.func @graph(%a: !half, %b: !half) -> !x {
  %0 = graph.call "aten.slice_backward.default"(%a) [0 : index, [4, 8], 1, 0, 4, 1] : (!half) -> !x
  %1 = graph.call "aten.slice_backward.default"(%b) [0 : index, [4, 8], 1, 4, 8, 1] : (!half) -> !x
  %2 = graph.call "aten.add.Tensor"(%0, %1) [0 : index, 1 : index, 1] : (!x, !x) -> !x
  return %2 : !x
}
