// The C library's own _longjmp, for the emulation's fibers. AddressSanitizer's takes every jump for
// an unwinding, and clears its marks from all memory between the fiber's stack and the thread's.
#include <dlfcn.h>
#include <setjmp.h>

extern "C" void __wrap__longjmp(jmp_buf context, int value) {
  static void* const plain = dlsym(dlopen("libc.so.6", RTLD_NOW | RTLD_NOLOAD), "_longjmp");
  reinterpret_cast<void (*)(jmp_buf, int)>(plain)(context, value);
}
