// As much of NVIDIA's driver as Triton's launcher calls. Launches go to a callback, and run
// nothing.
#include <cstdint>

extern "C" {
void (*on_launch)(const unsigned* grid_and_block, uintptr_t kernel, void** parameters);

int cuLaunchKernelEx(const unsigned* config, uintptr_t kernel, void** parameters, void**) {
  return on_launch(config, kernel, parameters), 0;
}
int cuModuleLoadData(uintptr_t* module, const void*) {
  static uintptr_t loaded = 0;
  return *module = ++loaded, 0;
}
int cuModuleGetFunction(uintptr_t* kernel, uintptr_t module, const char*) {
  return *kernel = module, 0;
}
int cuPointerGetAttribute(uintptr_t* on_device, int, uintptr_t address) {
  return *on_device = address, 0;
}
int cuCtxGetCurrent(uintptr_t* context) { return *context = 1, 0; }
// Every limit is a consumer card's shared memory.
int cuDeviceGetAttribute(int* value, int, int) { return *value = 99 << 10, 0; }
int cuFuncGetAttribute(int* value, int attribute, uintptr_t) {
  constexpr int kMostThreadsPerBlock = 0;
  return *value = attribute == kMostThreadsPerBlock ? 1024 : 0, 0;
}
int cuDeviceGet() { return 0; }
int cuFuncSetAttribute() { return 0; }
int cuFuncSetCacheConfig() { return 0; }
int cuModuleUnload() { return 0; }
}
