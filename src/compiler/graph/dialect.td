include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/OpBase.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Graph_Dialect : Dialect {
  let name = "graph";
  let cppNamespace = "::plait::compiler";
  let summary = "A functional graph of torch's operators on strided tensors of symbolic sizes";
  let description = [{
    A module has one graph, `func.func @graph`. The module's `graph.hints` holds a likely value of
    each symbol, or -1 for one that depends on data and may be 0 or 1. All others are 2 or more.
  }];
  let useDefaultTypePrinterParser = 1;
  let useDefaultAttributePrinterParser = 1;
}

def Graph_Tensor : TypeDef<Graph_Dialect, "Strided"> {
  let mnemonic = "tensor";
  let description = [{
    `!graph.tensor<bfloat16, [s0, 8], [16, 1], 4, "cuda:0">` has torch's type, sizes, strides, an
    offset and a device. What follows the sizes may be left out from the right: the tensor is then
    contiguous, at offset 0, on the CPU.
  }];
  let parameters = (ins StringRefParameter<>:$dtype, "::plait::compiler::Layout":$layout,
                        StringRefParameter<>:$device);
  let hasCustomAssemblyFormat = 1;
}

def Graph_Size : TypeDef<Graph_Dialect, "Size"> {
  let mnemonic = "size";
  let description = "`!graph.size<2 * s0 + -1>` is an integer whose value is known.";
  let parameters = (ins "::plait::compiler::Size":$size);
  let hasCustomAssemblyFormat = 1;
}

def Graph_Opaque : TypeDef<Graph_Dialect, "Opaque"> {
  let mnemonic = "opaque";
  let description = "Anything else, which only calls can use.";
}

def Graph_Sizes : AttrDef<Graph_Dialect, "Sizes"> {
  let mnemonic = "sizes";
  let description = "`#graph.sizes<[s0, 8]>`";
  let parameters = (ins "::plait::compiler::Sizes":$sizes);
  let hasCustomAssemblyFormat = 1;
}

class Graph_Op<string mnemonic, list<Trait> traits = []> : Op<Graph_Dialect, mnemonic, traits>;

def Graph_CallOp : Graph_Op<"call"> {
  let summary = "An operator that a library runs. Calls keep their order";
  let description = [{
    `graph.call "aten.sum.dim_IntList"(%x) [0 : index, [1], true, unit] : (...) -> ...`

    The list has every argument of the schema. An `index` names an operand, and `unit` is None.
    `reason` says why the call was not decomposed.
  }];
  let arguments = (ins StrAttr:$callee, Variadic<AnyType>:$inputs, ArrayAttr:$arguments,
                       OptionalAttr<StrAttr>:$reason);
  let results = (outs Variadic<AnyType>:$outputs);
  let assemblyFormat =
      "$callee `(` $inputs `)` $arguments attr-dict `:` functional-type($inputs, $outputs)";
}

def Graph_SizeOp : Graph_Op<"size", [Pure]> {
  let summary = "The integer that its type describes, whose symbols must have values by now";
  let results = (outs Graph_Size:$result);
  let assemblyFormat = "attr-dict `:` qualified(type($result))";
}

def Graph_ViewOp : Graph_Op<"view", [Pure]> {
  let summary = "The same storage in another layout";
  let arguments = (ins Graph_Tensor:$input);
  let results = (outs Graph_Tensor:$result);
  let assemblyFormat = "$input attr-dict `:` functional-type($input, $result)";
}

def Graph_MapOp : Graph_Op<"map", [Pure]> {
  let summary = "A scalar function of operands that broadcast to its dense result";
  let description = [{
    Operands are tensors, sizes and constants of `arith`. They are converted to the dtype
    `compute`, and the function's value to the result's. Unless the operation is `exact`, a kernel
    may keep that value wider than its type, and contract it with others.
  }];
  let arguments = (ins StrAttr:$function, Variadic<AnyType>:$inputs, StrAttr:$compute,
                       UnitAttr:$exact);
  let results = (outs Graph_Tensor:$result);
  let assemblyFormat =
      "$function `(` $inputs `)` `in` $compute attr-dict `:` functional-type($inputs, $result)";
  let hasVerifier = 1;
}

def Graph_ReduceOp : Graph_Op<"reduce", [Pure]> {
  let summary = "Combines the dims in which its dense result has size 1, in the result's dtype";
  let description = [{
    By `sum`, `product`, `max`, `min`, or `peak`: a maximum that may pass over NaN. The result has
    the operand's rank, and is float32, float64, int32 or int64.
  }];
  let arguments = (ins StrAttr:$combiner, Graph_Tensor:$input);
  let results = (outs Graph_Tensor:$result);
  let assemblyFormat = "$combiner $input attr-dict `:` functional-type($input, $result)";
  let hasVerifier = 1;
}

def Graph_ConcatOp : Graph_Op<"concat", [Pure]> {
  let summary = "Joins tensors of its dense result's dtype, none of them empty";
  let arguments = (ins Variadic<Graph_Tensor>:$inputs, I64Attr:$dim);
  let results = (outs Graph_Tensor:$result);
  let assemblyFormat = "$inputs `along` $dim attr-dict `:` functional-type($inputs, $result)";
}

def Graph_LaunchOp : Graph_Op<"launch"> {
  let summary = "Runs a function of the module @kernels, which gets the operands, then the results";
  let arguments = (ins StrAttr:$kernel, Variadic<Graph_Tensor>:$inputs);
  let results = (outs Variadic<Graph_Tensor>:$outputs);
  let assemblyFormat = "$kernel `(` $inputs `)` attr-dict `:` functional-type($inputs, $outputs)";
}

def Graph_TemporaryOp : Graph_Op<"temporary", [MemoryEffects<[MemAlloc]>]> {
  let summary = "A buffer that lives inside one kernel";
  let results = (outs AnyMemRef:$result);
  let assemblyFormat = "attr-dict `:` type($result)";
}

def Graph_WindowOp : Graph_Op<"window", [Pure]> {
  let summary = "A strided part of a kernel's buffer";
  let description = "`place` has the offset, and the number of elements in the buffer.";
  let arguments = (ins AnyMemRef:$buffer, Graph_Sizes:$sizes, Graph_Sizes:$strides,
                       Graph_Sizes:$place);
  let results = (outs AnyMemRef:$result);
  let assemblyFormat = [{
    $buffer `sizes` $sizes `strides` $strides `place` $place attr-dict `:`
    functional-type($buffer, $result)
  }];
}
