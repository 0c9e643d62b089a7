// What the all-reduce kernel's text begins with, in place of the system's headers, which a device's
// compiler may lack. Some compilers define these names themselves, though not all alike.
#define int32_t int
#define uint32_t unsigned
#define int64_t long
#define uint64_t plait_word
#define uintptr_t plait_word
#define size_t plait_word
using plait_word = unsigned long;
