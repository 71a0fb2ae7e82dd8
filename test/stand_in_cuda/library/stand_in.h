// A stand-in for CUDA's runtime and driver, cuBLAS and NVML: sm_90 devices in host memory.
// Work runs at once, on the calling thread. See docs/stand-in.md.
//
// Note [Sources of the rules]
// Each check that can fail a call names its source. "API: name" is the comment on that name in
// CUDA's headers, "Guide: title" a section of the CUDA Programming Guide, and "owner/repo#number"
// a report on GitHub from real hardware.
#pragma once
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <functional>
#include <map>
#include <mutex>
#include <vector>

// The headers declare the C functions, so the compiler checks each signature for each CUDA.
#define API extern "C"
#define TRY(call) \
  if (cudaError_t error_ = (call)) return error_

namespace stand_in {

constexpr int MAX_DEVICES = 8, HOST = -1;
constexpr size_t DEVICE_BYTES = size_t{4} << 30;

using Work = std::function<void()>;  // Empty for a kernel that does nothing.

// The counts, in the order of stand_in_cuda.Counts.
enum Count { KERNELS, COPIES, MODULES, CAPTURES, REPLAYS, LIVE_GRAPHS, ERRORS, COUNTS };

struct Draw {
  long device, seed, offset, thread, replayed;
};

struct Block {
  size_t size;
  int device;  // Or HOST, for pinned memory.
};

struct Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  int thread;
  cudaStream_t origin;
  cudaGraph_t graph;
  bool open = true, invalid = false;
};

// One lock guards everything. The library's globals are never destroyed, because PyTorch's
// destructors call CUDA.
struct Locked {
  static std::recursive_mutex& mutex() {
    static auto& one = *new std::recursive_mutex;
    return one;
  }
  std::lock_guard<std::recursive_mutex> guard{mutex()};
};

// log.cpp
void count(Count what, long amount = 1);
void log_draw(const Draw& draw);
void before_launch(Count what);
cudaError_t fail(cudaError_t error, const char* what);
cudaError_t lacks(const char* function);

// devices.cpp
int current_device();
int device_count();
bool has_context();
void use_context();

// memory.cpp
Block* block_of(const void* pointer);

// streams.cpp
cudaStream_t resolve(cudaStream_t stream);
bool is_legacy(cudaStream_t stream);
cudaError_t enqueue(cudaStream_t stream, Count what, const Work& work);

// graphs.cpp
std::vector<Capture*>& open_captures();
Capture* open_capture(Capture* capture);
cudaError_t invalidate(Capture* capture, cudaError_t error, const char* what);
cudaError_t potentially_unsafe(const char* what);

// aten_kernels.cpp
Work emulate(const char* kernel, void** arguments);

}  // namespace stand_in

using namespace stand_in;

// What CUDA's opaque handles point to.
struct CUstream_st {
  int device;
  bool blocking;
  int priority = 0;
  Capture* capture = nullptr;
  bool destroyed = false;
};

struct CUgraph_st {
  std::vector<Work> nodes;
};
