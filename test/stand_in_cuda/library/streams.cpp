// Streams and events, neither of which is ever freed. Time passes by one for each piece of work.
#include <algorithm>

#include "stand_in.h"

struct CUevent_st {
  int device;
  long time = 0;
  Capture* capture = nullptr;
};

namespace stand_in {

static long clocks[MAX_DEVICES];

bool is_legacy(cudaStream_t stream) { return !stream || stream == cudaStreamLegacy; }

cudaStream_t resolve(cudaStream_t stream) {
  static CUstream_st defaults[MAX_DEVICES];
  if (!is_legacy(stream) && stream != cudaStreamPerThread) return stream;
  int device = current_device();
  defaults[device].device = device;
  return &defaults[device];
}

// Guide: Prohibited and Unhandled Operations.
static cudaError_t check_legacy_use(cudaStream_t stream) {
  if (is_legacy(stream))
    for (Capture* capture : open_captures())
      if (capture->origin->blocking && capture->origin->device == current_device())
        return invalidate(capture, cudaErrorStreamCaptureImplicit, "a use of the legacy stream");
  return cudaSuccess;
}

cudaError_t enqueue(cudaStream_t handle, Count what, const Work& work) {
  before_launch(what);
  Locked locked;
  use_context();
  cudaStream_t stream = resolve(handle);
  // Guide: Stream and Event Behavior.
  if (what == KERNELS && stream->device != current_device())
    return fail(cudaErrorInvalidResourceHandle, "a launch on another device's stream");
  TRY(check_legacy_use(handle));
  if (Capture* capture = open_capture(stream->capture)) {
    // API: cudaErrorStreamCaptureInvalidated.
    if (capture->invalid) return fail(cudaErrorStreamCaptureInvalidated, "a launch");
    capture->graph->nodes.push_back(work);
    return cudaSuccess;
  }
  count(what);
  clocks[stream->device]++;
  if (work) work();
  return cudaSuccess;
}

}  // namespace stand_in

API cudaError_t cudaDeviceSynchronize() {
  Locked locked;
  use_context();
  // Guide: Prohibited and Unhandled Operations. In any mode and thread: NVIDIA/TensorRT#2888.
  cudaError_t error = cudaSuccess;
  for (Capture* capture : open_captures())
    if (capture->origin->device == current_device())
      error = invalidate(capture, cudaErrorStreamCaptureUnsupported, __func__);
  return error;
}

API cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

API cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  use_context();
  *stream = new CUstream_st{current_device(), !(flags & cudaStreamNonBlocking), priority};
  return cudaSuccess;
}

API cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

API cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return cudaStreamCreateWithPriority(stream, 0, 0);
}

API cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  Locked locked;
  stream->destroyed = true;
  return cudaSuccess;
}

API cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = resolve(stream)->priority;
  return cudaSuccess;
}

API cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Locked locked;
  use_context();
  TRY(check_legacy_use(stream));
  // Guide: Prohibited and Unhandled Operations.
  if (Capture* capture = open_capture(resolve(stream)->capture))
    return invalidate(capture, cudaErrorStreamCaptureUnsupported, __func__);
  return cudaSuccess;
}

API cudaError_t cudaStreamQuery(cudaStream_t stream) { return cudaStreamSynchronize(stream); }

API cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  use_context();
  *event = new CUevent_st{current_device()};
  return cudaSuccess;
}

API cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

API cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned flags) {
  Locked locked;
  use_context();
  cudaStream_t stream = resolve(handle);
  // API: cudaStreamDestroy. On a GPU, any later use of the handle is undefined.
  if (stream->destroyed)
    return fail(cudaErrorInvalidResourceHandle, "an event recorded on a destroyed stream");
  // API: cudaEventRecord.
  if (stream->device != event->device)
    return fail(cudaErrorInvalidResourceHandle, "an event recorded on another device's stream");
  event->time = clocks[stream->device];
  event->capture = flags & cudaEventRecordExternal ? nullptr : open_capture(stream->capture);
  return cudaSuccess;
}

API cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, 0);
}

API cudaError_t cudaEventQuery(cudaEvent_t event) {
  Locked locked;
  // API: cudaErrorCapturedEvent.
  if (Capture* capture = open_capture(event->capture))
    return invalidate(capture, cudaErrorCapturedEvent, __func__);
  return potentially_unsafe(__func__);  // pytorch/pytorch#105182.
}

API cudaError_t cudaEventSynchronize(cudaEvent_t event) { return cudaEventQuery(event); }

API cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  // Benchmarks repeat until a set time has passed, so a long one keeps them short.
  *ms = std::max<float>(end->time - start->time, 0.5);
  return cudaSuccess;
}

API cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  Locked locked;
  use_context();
  Capture* capture = open_capture(event->capture);
  if (!capture) return cudaSuccess;
  // API: cudaErrorStreamCaptureImplicit.
  if (is_legacy(handle)) return invalidate(capture, cudaErrorStreamCaptureImplicit, __func__);
  cudaStream_t stream = resolve(handle);
  // API: cudaErrorStreamCaptureMerge.
  if (open_capture(stream->capture) && stream->capture != capture)
    return invalidate(capture, cudaErrorStreamCaptureMerge, __func__);
  stream->capture = capture;
  return cudaSuccess;
}
