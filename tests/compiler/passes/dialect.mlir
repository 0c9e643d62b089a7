// RUN: plait-opt --split-input-file --verify-diagnostics %s | FileCheck %s

// Equal polynomials are one type, and what is contiguous prints no strides.
// CHECK: !graph.tensor<float32, [2 * s0 * s1 + 3, 8]>
// CHECK-SAME: !graph.tensor<int64, [4], [2], 1, "cuda:0">
func.func @graph(%x: !graph.tensor<float32, [s1 * s0 + 3 + s0 * s1, 8], [8, 1], 0, "cpu">,
                 %y: !graph.tensor<int64, [4], [2], 1, "cuda:0">)
    -> !graph.tensor<float32, [2 * s0 * s1 + 3, 8]> {
  return %x : !graph.tensor<float32, [3 + s0 * 2 * s1, 8]>
}

// -----

!x = !graph.tensor<float32, [4]>
func.func @graph(%x: !x) {
  // expected-error @+1 {{does not broadcast}}
  %y = graph.map "exp"(%x) in "float32" : (!x) -> !graph.tensor<float32, [5]>
  return
}

// -----

// expected-error @+1 {{expected a number or a symbol}}
func.func private @graph(!graph.tensor<float32, [rows]>)
