// The source of random numbers that Rust extensions, such as safetensors, load. Wine 8 lacks it.
#include <windows.h>

extern "C" BOOLEAN WINAPI SystemFunction036(void* data, ULONG bytes);  // RtlGenRandom

extern "C" __declspec(dllexport) BOOL WINAPI ProcessPrng(void* data, SIZE_T bytes) {
  return SystemFunction036(data, ULONG(bytes));
}
