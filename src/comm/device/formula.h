// A reduction as the kernel takes it. This is C, C++, OpenCL C, CUDA and HIP at once.
#ifndef PLAIT_FORMULA_H_
#define PLAIT_FORMULA_H_

enum { kUnsignedInteger, kSignedInteger, kBinary16, kBrainFloat, kBinary32, kBinary64 };
enum { kAdd, kMultiply, kGreater, kLesser, kBitAnd, kBitOr, kBitXor };
/// The kernel's buffers are eight sources, and then the target.
enum { kTargetBuffer = 8, kBuffers = 9 };

struct Formula {
  unsigned long offsets[kBuffers];  ///< In bytes.
  unsigned long count;
  unsigned long run;     ///< How many neighbouring elements one thread takes.
  unsigned long factor;  ///< The bits of a wide value.
  unsigned wide;         ///< A bit for each buffer.
  unsigned scaled;
  int sources;
  int divisor;
  int format;
  int operation;
  int bytes;
  int wide_bytes;
};

#endif  // PLAIT_FORMULA_H_
